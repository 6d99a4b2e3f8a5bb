"""Applies the outcomes of passes, steps and turns of sampling."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from pissa_serve.actors.distributed.refusals import GradientDroppedError
from pissa_serve.actors.training.calls import Passed
from pissa_serve.clients.errors import InvalidRequestError, PissaError, StorageError
from pissa_serve.clients.schemas.columns import Scores, StepScores
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.clients.schemas.training import StepResult
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.endings import discard, end_sampling, stop_waiting, succeed
from pissa_serve.service.pools.planning.faults import is_passing, postpone, refused_in_turn
from pissa_serve.service.pools.planning.passes import joined_logprobs, next_piece
from pissa_serve.service.pools.planning.sampling import STEPS, sampler_of, samplers_in
from pissa_serve.service.pools.planning.state import Pool, Request
from pissa_serve.service.records.entries import Gradient

_INCOMPLETE = (
    "A pass that was sent before this step failed, was cancelled or never arrived. "
    "The gradient of the others was dropped, and no step was taken."
)


def apply_train(
    pool: Pool, call: calls.Train, results: Sequence[Passed | PissaError], seconds: float, now: float
) -> None:
    requests = [queue.requests[0] for queue in call.queues]
    served = Counter[str]()
    for request in requests:
        served[request.tenant] += next_piece(request).tokens
    _count_turn(pool, call.share, served, passes=1)
    pool.pass_seconds, seconds_a_token = seconds, seconds / served.total()
    for queue, request, result in zip(call.queues, requests, results, strict=True):
        queue.waiting_since = pool.trained_at[queue.tenant] = pool.turn
        pool.copies[queue.id].fetched = False
        if isinstance(result, PissaError):
            refused_in_turn(pool, queue, result, now)
            continue
        request.seconds += seconds_a_token * next_piece(request).tokens
        request.results.append(result)
        if len(request.results) == len(request.pieces):
            _finish_pass(pool, request, queue.gradient, now)


def apply_step(pool: Pool, call: calls.Step, results: Sequence[StepResult | PissaError], now: float) -> None:
    for queue, (_, settings), result in zip(call.queues, call.message.steps, results, strict=True):
        request = queue.requests[0]
        pool.copies[queue.id].fetched = False
        if isinstance(result, GradientDroppedError):
            succeed(pool, request, result, now, Gradient(), point={})
        elif isinstance(result, PissaError):
            refused_in_turn(pool, queue, result, now)
        elif settings is None:
            succeed(pool, request, InvalidRequestError(_INCOMPLETE), now, Gradient(), point={})
        else:
            answer = StepResult(grad_norm=result.grad_norm, step=result.step, passes=queue.gradient.passes)
            succeed(pool, request, answer, now, Gradient(), point={"step": result.step, "grad_norm": result.grad_norm})


def apply_generate(
    pool: Pool, call: calls.Generate, results: Mapping[str, SampleResult | PissaError], now: float
) -> None:
    samplings, served = pool.samplings, Counter[str]()
    samplings.cancelled.clear()
    for request in call.requests:
        served[request.tenant] += STEPS * request.payload.request.num_samples
        if request.id not in samplings.running:
            stop_waiting(pool, request)
            samplings.running[request.id], request.obstacle = request, None
            served[request.tenant] += len(request.payload.request.prompt)
    for name in samplers_in(call.requests):
        pool.copies[name].used, pool.copies[name].fetched = now, False
    if call.share:
        _count_turn(pool, call.share, served, passes=STEPS)
        samplings.turn = pool.turn
    for request_id, result in results.items():
        request = samplings.running[request_id]
        if isinstance(result, PissaError) and is_passing(request, result):
            samplings.waiting.setdefault(request.tenant, {})[request_id] = samplings.running.pop(request_id)
            postpone(request, result, now)
            sampler = sampler_of(request)
            if isinstance(result, StorageError) and sampler and sampler not in samplers_in(samplings.running.values()):
                discard(pool, sampler)  # its spill may be damaged, and its checkpoint whole
        else:
            end_sampling(pool, request, result)


def _count_turn(pool: Pool, share: calls.Share, served: Mapping[str, int], passes: int) -> None:
    charged = {tenant: tokens for tenant, tokens in served.items() if tenant not in share.exempt}
    pool.scheduler.charge(share.leader, charged, share.waiting, passes)
    pool.turn += 1
    pool.quick_calls.clear()


def _finish_pass(pool: Pool, request: Request, pending: Gradient, now: float) -> None:
    parts, payload = request.results, request.payload
    scores = {
        "loss": math.fsum(part.loss for part in parts),
        "offsets": payload.columns.offsets if payload.return_logprobs else b"",
        "logprobs": joined_logprobs(request),
    }
    if request.kind == "forward":
        succeed(pool, request, Scores(**scores), now, None, used={"forward_tokens": request.tokens})
        return
    point = {"loss": scores["loss"], "weight": math.fsum(part.weight for part in parts)}
    gradient, used = pending._replace(passes=pending.passes + 1), {"trained_tokens": request.tokens}
    if step := parts[-1].step:
        stepped = {"step": step.step, "grad_norm": step.grad_norm}
        answer = StepScores(**scores, **stepped, passes=gradient.passes)
        succeed(pool, request, answer, now, Gradient(), point | stepped, used)
    else:
        succeed(pool, request, Scores(**scores), now, gradient, point, used)
