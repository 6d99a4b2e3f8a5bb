"""One pass of several adapters' data over the base."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters.optimizer import commit_gradient
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.models.adapting import adapt_with
from pissa_serve.actors.models.batch import pack
from pissa_serve.actors.models.head import score_rows
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.models.packing import plan_micro_batches
from pissa_serve.actors.models.pipeline import run_forward, run_forward_backward
from pissa_serve.actors.training.losses import Objective
from pissa_serve.actors.training.orders import Work
from pissa_serve.clients.errors import InvalidRequestError, PissaError
from pissa_serve.clients.schemas.training import PassResult


def run_pass(
    stage: Stage,
    works: Sequence[Work],
    adapters: Sequence[AdapterState | None],
    backward: bool,
    micro_batch_tokens: int,
) -> list[PassResult | PissaError]:
    """Every rank gets the same results. Each adapter may appear once."""
    learners = {index: adapter for index, adapter in enumerate(adapters) if adapter and backward}
    for index, adapter in learners.items():
        adapter.open_request(works[index].first)
    logprobs = _logprobs(stage, works, adapters, backward, micro_batch_tokens)
    # One collective tells every rank all log-probabilities, and whose gradient is not finite on any rank.
    shared = torch.cat((logprobs, _overflowed(learners, len(works))))
    dist.all_reduce(shared)
    *scores, faults = shared.split([*(sum(len(datum.tokens) for datum in work.data) for work in works), len(works)])
    results: list[PassResult | PissaError] = []
    for index, (work, score) in enumerate(zip(works, scores, strict=True)):
        loss = Objective.of(work.loss, work.data, score.device).per_token(score).sum(dtype=torch.float64).item()
        if faults[index] or not math.isfinite(loss):
            what = "gradient" if math.isfinite(loss) else "loss"
            results.append(InvalidRequestError(f"The {what} is not finite. The request has changed nothing."))
            if index in learners:
                del learners[index].tensors["partial"]
            continue
        if index in learners and work.last:
            commit_gradient(learners[index], stage.groups)
        pieces = score.split([len(datum.tokens) for datum in work.data])
        results.append(PassResult.model_construct(loss=loss, logprobs=[piece.tolist() for piece in pieces]))
    return results


def _overflowed(learners: Mapping[int, AdapterState], works: int) -> Tensor:
    """1 for each work whose gradient is not finite on this rank. The device is read once for all."""
    flags = torch.zeros(works)
    gradients = {index: each.tensors["partial"] for index, each in learners.items() if each.layout.size}
    if gradients:
        extremes = torch.stack([extreme for gradient in gradients.values() for extreme in gradient.aminmax()])
        flags[list(gradients)] = extremes.cpu().view(-1, 2).isfinite().all(1).logical_not().float()
    return flags


def _logprobs(
    stage: Stage,
    works: Sequence[Work],
    adapters: Sequence[AdapterState | None],
    backward: bool,
    micro_batch_tokens: int,
) -> Tensor:
    """All works' log-probabilities end to end, on the host. Each is given by one rank, and is zero on the others."""
    place, device = stage.groups.place, stage.groups.device
    sequences = [(owner, datum) for owner, work in enumerate(works) for datum in work.data]
    sizes = [(owner, len(datum.tokens)) for owner, datum in sequences]
    plan = plan_micro_batches(sizes, place.layout.dp, micro_batch_tokens)[place.dp]
    adapt = adapt_with([adapter.operands(backward) if adapter else () for adapter in adapters])
    # Everything goes to the device now: a copy from the host in mid-pass would wait for all that was launched.
    batches, targets, objectives = [], [], []
    for members in ([sequences[index] for index in indices] for indices in plan):
        inputs = [(owner, datum.tokens) for owner, datum in members]
        batches.append(pack(inputs, owners=len(works), multiple=place.layout.tp, device=device, adapt=adapt))
        if place.last_stage:
            targets.append(
                torch.tensor([t for _, datum in members for t in datum.targets], dtype=torch.long).to(device)
            )
            by_loss = itertools.groupby(members if backward else (), key=lambda member: works[member[0]].loss)
            objectives.append([Objective.of(loss, [datum for _, datum in run], device) for loss, run in by_loss])
    scores = []

    def finish(index: int, hidden: Tensor) -> Tensor | None:
        slopes = functools.partial(_slopes, objectives[index]) if backward else None
        logprobs, gradient = score_rows(stage, batches[index].owners, adapt, hidden, targets[index], slopes)
        scores.append(logprobs)
        return gradient

    (run_forward_backward if backward else run_forward)(stage, batches, finish)
    starts = list(itertools.accumulate((size for _, size in sizes), initial=0))
    result = torch.zeros(starts[-1])
    if place.last_stage and place.tp == 0:
        rows = [row for indices in plan for index in indices for row in range(starts[index], starts[index + 1])]
        result[torch.tensor(rows, dtype=torch.long)] = torch.cat(scores).cpu()
    return result


def _slopes(objectives: Sequence[Objective], rows: slice, logprobs: Tensor) -> Tensor:
    """The objectives lie end to end, and `rows` may cut across several."""
    slopes, start = [], 0
    for objective in objectives:
        first, stop = max(rows.start, start), min(rows.stop, start + len(objective.weights))
        if first < stop:
            slopes.append(
                objective.slope(logprobs[first - rows.start : stop - rows.start], slice(first - start, stop - start))
            )
        start += len(objective.weights)
    return torch.cat(slopes)
