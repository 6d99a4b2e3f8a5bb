"""One pass of several adapters' data over the base."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters.optimizer import commit_and_step, commit_gradient
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.models.adapting import adapt_with
from pissa_serve.actors.models.batch import pack_column
from pissa_serve.actors.models.head import score_rows
from pissa_serve.actors.models.packing import plan_micro_batches
from pissa_serve.actors.models.pipeline import run_forward, run_forward_backward
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.training.calls import Passed
from pissa_serve.actors.training.losses import Objective, slopes_of
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.actors.training.rows import TokenRows
from pissa_serve.clients.errors import InvalidRequestError, PissaError


def run_pass(
    stage: Stage,
    works: Sequence[PassWork],
    adapters: Sequence[AdapterState | None],
    backward: bool,
    micro_batch_tokens: int,
    meanwhile: AbstractContextManager[None],
) -> list[Passed | PissaError]:
    """All ranks get the same results, but only the first the log-probabilities. Each adapter may learn once.

    `meanwhile` is open while the device computes.
    """
    learners = {index: adapter for index, adapter in enumerate(adapters) if adapter and backward}
    for index, adapter in learners.items():
        adapter.open_request(works[index].first)
    rows = TokenRows([work.columns for work in works])
    logprobs = _logprobs(stage, works, rows, adapters, backward, micro_batch_tokens, meanwhile)
    faults = _overflowed(learners, len(works))
    if dist.get_world_size() > 1:
        # One collective tells every rank all log-probabilities, and whose gradient is not finite on any rank.
        shared = torch.cat((logprobs, faults))
        dist.all_reduce(shared)
        logprobs, faults = shared.split([rows.count, len(works)])
    results: list[Passed | PissaError] = []
    for index, (work, span, fault) in enumerate(zip(works, rows.spans, faults.tolist(), strict=True)):
        objective = Objective(work.loss, *rows.loss_inputs[:, span])
        try:
            results.append(_conclude(stage, work, learners.get(index), objective, logprobs[span], bool(fault)))
        except PissaError as error:
            results.append(error)
    return results


def _conclude(
    stage: Stage, work: PassWork, learner: AdapterState | None, objective: Objective, logprobs: Tensor, overflowed: bool
) -> Passed:
    """Keep the work's gradient and take its step, or refuse it."""
    loss, step = objective.per_token(logprobs).sum(dtype=torch.float64).item(), None
    if overflowed or not math.isfinite(loss):
        if learner:
            del learner.tensors["partial"]
        what = "gradient" if math.isfinite(loss) else "loss"
        raise InvalidRequestError(f"The {what} is not finite. The request has changed nothing.")
    if learner and work.last and work.step:
        step = commit_and_step(learner, work.step, stage.groups)
    elif learner and work.last:
        commit_gradient(learner, stage.groups)
    wanted = work.return_logprobs and stage.groups.place.rank == 0
    weight = objective.weights.abs().sum(dtype=torch.float64).item()
    return Passed(loss, weight, logprobs.numpy().tobytes() if wanted else b"", step)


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
    works: Sequence[PassWork],
    rows: TokenRows,
    adapters: Sequence[AdapterState | None],
    backward: bool,
    micro_batch_tokens: int,
    meanwhile: AbstractContextManager[None],
) -> Tensor:
    """All works' log-probabilities end to end, on the host. Each is given by one rank, and is zero on the others."""
    place, device = stage.groups.place, stage.groups.device
    plan = plan_micro_batches(rows.sizes, place.layout.dp, micro_batch_tokens)[place.dp]
    adapt = adapt_with([adapter.operands(backward) if adapter else () for adapter in adapters])
    # Everything goes to the device now: a copy from the host in mid-pass would wait for all that was launched.
    taken = [rows.of(sequences) for sequences in plan]
    batches, targets, objectives = [], [], []
    for sequences, own in zip(plan, taken, strict=True):
        sizes = [rows.sizes[index] for index in sequences]
        batches.append(
            pack_column(
                rows.tokens[own], sizes, owners=len(works), multiple=place.layout.tp, device=device, adapt=adapt
            )
        )
        if place.last_stage:
            targets.append(rows.targets[own].to(device))
        if place.last_stage and backward:
            objectives.append(_objectives(works, sizes, rows.loss_inputs[:, own].to(device)))
    scores = []

    def finish(index: int, hidden: Tensor) -> Tensor | None:
        slopes = functools.partial(slopes_of, objectives[index]) if backward else None
        logprobs, gradient = score_rows(stage, batches[index].owners, adapt, hidden, targets[index], slopes)
        scores.append(logprobs)
        return gradient

    with meanwhile:
        (run_forward_backward if backward else run_forward)(stage, batches, finish)
    result = torch.zeros(rows.count)
    if place.last_stage and place.tp == 0:
        result[torch.cat(taken)] = torch.cat(scores).cpu()
    return result


def _objectives(works: Sequence[PassWork], sizes: Sequence[tuple[int, int]], inputs: Tensor) -> list[Objective]:
    """One for each run of a micro-batch's sequences that have the same loss."""
    objectives, start = [], 0
    tokens_by_owner = {owner: sum(n for _, n in run) for owner, run in itertools.groupby(sizes, lambda size: size[0])}
    for loss, owners in itertools.groupby(tokens_by_owner, lambda owner: works[owner].loss):
        stop = start + sum(tokens_by_owner[owner] for owner in owners)
        objectives.append(Objective(loss, *inputs[:, start:stop]))
        start = stop
    return objectives
