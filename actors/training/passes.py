"""One pass of several adapters' data over the base."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters.optimizer import commit_and_step, commit_gradient
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.models.adapting import adapt_with
from pissa_serve.actors.models.branching import can_branch
from pissa_serve.actors.models.packing import plan_micro_batches
from pissa_serve.actors.models.pipeline import run_forward, run_forward_backward
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.training.bundles import Bundle, bundle
from pissa_serve.actors.training.calls import Passed
from pissa_serve.actors.training.losses import Objective
from pissa_serve.actors.training.micro_batches import lay_out
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.actors.training.rows import TokenRows
from pissa_serve.actors.training.scoring import Scorer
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
    _add_references(stage, works, rows, micro_batch_tokens)
    logprobs = _logprobs(stage, works, rows, adapters, backward, micro_batch_tokens, meanwhile)
    faults = _overflowed(learners, len(works))
    if dist.get_world_size() > 1:
        # One collective tells every rank all log-probabilities, and whose gradient is not finite on any rank.
        shared = torch.cat((logprobs, faults))
        dist.all_reduce(shared)
        logprobs, faults = shared.split([rows.count, len(works)])
    results: list[Passed | PissaError] = []
    for index, (work, span, fault) in enumerate(zip(works, rows.spans, faults.tolist(), strict=True)):
        objective = Objective.of(work.loss, rows.loss_inputs[:, span], work.columns.lengths)
        try:
            results.append(_conclude(stage, work, learners.get(index), objective, logprobs[span], bool(fault)))
        except PissaError as error:
            results.append(error)
    return results


def _conclude(
    stage: Stage, work: PassWork, learner: AdapterState | None, objective: Objective, logprobs: Tensor, overflowed: bool
) -> Passed:
    """Keep the work's gradient and take its step, or refuse it."""
    loss, step = objective.terms(logprobs).sum(dtype=torch.float64).item(), None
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
    return Passed(loss, objective.weight, logprobs.numpy().tobytes() if wanted else b"", step)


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
    place, losses = stage.groups.place, [work.loss for work in works]
    bundles = _bundles(stage, works, micro_batch_tokens)
    sizes = [(rows.sizes[each.sequences[0]][0], each.rows) for each in bundles]
    plan = plan_micro_batches(sizes, place.layout.dp, micro_batch_tokens)[place.dp]
    adapt = adapt_with([adapter.operands(backward) if adapter else () for adapter in adapters])
    # Everything goes to the device now: a copy from the host in mid-pass would wait for all that was launched.
    micro_batches = [lay_out(stage, rows, [bundles[index] for index in members], adapt) for members in plan]
    inputs = rows.loss_inputs if backward else None
    scorers = [Scorer(stage, micro, losses, inputs) for micro in micro_batches if place.last_stage]
    scores = []

    def finish(index: int, hidden: Tensor) -> Tensor | None:
        logprobs, gradient = scorers[index].score(hidden)
        scores.append(logprobs)
        return gradient

    with meanwhile:
        (run_forward_backward if backward else run_forward)(stage, [micro.batch for micro in micro_batches], finish)
    result = torch.zeros(rows.count)
    if place.last_stage and place.tp == 0:
        result[torch.cat([micro.tokens for micro in micro_batches])] = torch.cat(scores).cpu()
    return result


def _bundles(stage: Stage, works: Sequence[PassWork], budget: int) -> list[Bundle]:
    """Of all works, with their sequences numbered through."""
    bundles, first, branching = [], 0, can_branch(stage.architecture)
    for work in works:
        for each in bundle(work.columns, work.loss, budget, branching):
            each.sequences = [first + sequence for sequence in each.sequences]
            bundles.append(each)
        first += len(work.columns.lengths)
    return bundles


def _add_references(stage: Stage, works: Sequence[PassWork], rows: TokenRows, micro_batch_tokens: int) -> None:
    """Score with the adapter off those works whose loss needs a reference and was given none."""
    lacking = [n for n, work in enumerate(works) if work.loss.name == "dpo" and work.columns.logprobs is None]
    if not lacking:
        return
    own = [works[index] for index in lacking]
    own_rows = TokenRows([work.columns.model_copy(update={"routing": None}) for work in own])  # the original chooses
    logprobs = _logprobs(stage, own, own_rows, [None] * len(own), False, micro_batch_tokens, nullcontext())
    if dist.get_world_size() > 1:
        dist.all_reduce(logprobs)
    for index, span in zip(lacking, own_rows.spans, strict=True):
        rows.loss_inputs[1, rows.spans[index]] = logprobs[span]
