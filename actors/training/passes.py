"""One pass of several tenants' data over the base."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters.optimizer import commit_gradient
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.formats.tensor_reader import is_finite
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
    stage: Stage, works: Sequence[Work], tenants: Sequence[AdapterState | None], backward: bool, micro_batch_tokens: int
) -> list[PassResult | PissaError]:
    """Every rank gets the same results. Each tenant may appear once."""
    learners = {index: tenant for index, tenant in enumerate(tenants) if tenant and backward}
    for index, tenant in learners.items():
        tenant.open_request(works[index].first)
    logprobs = _logprobs(stage, works, tenants, backward, micro_batch_tokens)
    overflowed = [
        index in learners and not is_finite(learners[index].tensors["partial"]) for index in range(len(works))
    ]
    # One collective tells every rank all log-probabilities, and whose gradient is not finite on any rank.
    shared = torch.cat((logprobs.cpu(), torch.tensor(overflowed, dtype=torch.float32)))
    dist.all_reduce(shared)
    *scores, faults = shared.split([*(sum(len(datum.tokens) for datum in work.data) for work in works), len(works)])
    results: list[PassResult | PissaError] = []
    for index, (work, score) in enumerate(zip(works, scores, strict=True)):
        loss = Objective.of(work.loss, work.data, score.device).per_token(score).sum(dtype=torch.float64).item()
        if faults[index] or not math.isfinite(loss):
            what = "gradient" if math.isfinite(loss) else "loss"
            results.append(InvalidRequestError(f"The {what} is not finite. The request has changed nothing."))
            if index in learners:
                learners[index].drop("partial")
            continue
        if index in learners and work.last:
            commit_gradient(learners[index], stage.groups)
        pieces = score.split([len(datum.tokens) for datum in work.data])
        results.append(PassResult.model_construct(loss=loss, logprobs=[piece.tolist() for piece in pieces]))
    return results


def _logprobs(
    stage: Stage, works: Sequence[Work], tenants: Sequence[AdapterState | None], backward: bool, micro_batch_tokens: int
) -> Tensor:
    """All works' log-probabilities end to end. Each is given by one rank, and is zero on the others."""
    place, device = stage.groups.place, stage.groups.device
    sequences = [(owner, datum) for owner, work in enumerate(works) for datum in work.data]
    sizes = [(owner, len(datum.tokens)) for owner, datum in sequences]
    starts = list(itertools.accumulate((size for _, size in sizes), initial=0))
    plan = plan_micro_batches(sizes, place.layout.dp, micro_batch_tokens)[place.dp]
    adapt = adapt_with(tenants) if any(tenants) else None
    batches = [
        pack(
            [(sequences[i][0], torch.tensor(sequences[i][1].tokens)) for i in members],
            multiple=place.layout.tp,
            device=device,
            adapt=adapt,
            mixed=len(works) > 1,
        )
        for members in plan
    ]
    result = torch.zeros(starts[-1], device=device)

    def finish(index: int, hidden: Tensor) -> Tensor | None:
        members = [sequences[i] for i in plan[index]]
        targets = torch.tensor([t for _, datum in members for t in datum.targets], dtype=torch.long, device=device)
        objectives = [
            Objective.of(works[owner].loss, [datum for _, datum in owned], device)
            for owner, owned in itertools.groupby(members if backward else (), key=lambda member: member[0])
        ]
        logprobs, gradient = score_rows(
            stage, batches[index], hidden, targets, (lambda *args: _slopes(objectives, *args)) if backward else None
        )
        if place.tp == 0:
            for i, piece in zip(plan[index], logprobs.split([sizes[i][1] for i in plan[index]]), strict=True):
                result[starts[i] : starts[i + 1]] = piece
        return gradient

    (run_forward_backward if backward else run_forward)(stage, batches, finish)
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
