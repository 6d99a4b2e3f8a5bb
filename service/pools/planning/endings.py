"""How a request ends, and what that leaves of its adapter."""

from typing import Any

from pissa_serve.clients.errors import PissaError, RankError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.service.pools.planning.blame import FATAL_CRASHES
from pissa_serve.service.pools.planning.state import AdapterQueue, Pool, Request
from pissa_serve.service.records.entries import Ending, Gradient


def succeed(
    pool: Pool,
    request: Request,
    result: Answer | PissaError,
    now: float,
    gradient: Gradient | None,
    point: dict[str, Any] | None = None,
    used: dict[str, int] | None = None,
) -> None:
    """It has run. With a `gradient` it has changed the adapter, as even a step does that only drops the gradient."""
    queue = pool.queues[request.adapter]
    if not request.replay:  # a replay keeps its first answer
        if_cancelled = _without(queue.gradient, request)
        pool.endings.append(Ending(request, result, gradient is not None, gradient, if_cancelled, point, used))
        queue.gradient = queue.gradient if gradient is None else gradient
    pass_turn(pool, request, now)
    if gradient is not None:
        queue.applied = request.seq
        queue.unsaved_requests += 1
        queue.unsaved_seconds += request.seconds
        review_snapshot(pool, queue, now)


def fail(pool: Pool, request: Request, error: PissaError | None, now: float) -> None:
    """It has changed nothing. Without an error, it only uses up its number."""
    if request.kind == "sample":
        assert error
        end_sampling(pool, request, error)
        return
    queue = pool.queues[request.adapter]
    if request.kind == "create":
        queue.failure = error
    elif request.replay:
        assert error
        discard(pool, queue.id)
        for waiting in queue.unanswered:
            fail(pool, waiting, type(error)(f"The adapter could not be rebuilt: {error}"), now)
    else:
        queue.gradient = _without(queue.gradient, request)
        pool.endings.append(Ending(request, error, gradient=queue.gradient, gradient_if_cancelled=queue.gradient))
        pass_turn(pool, request, now)


def end_sampling(pool: Pool, request: Request, result: SampleResult | PissaError) -> None:
    if not pool.samplings.running.pop(request.id, None):
        stop_waiting(pool, request)
    used = None
    if isinstance(result, SampleResult):
        sampled = sum(len(sample.tokens) for sample in result.samples)
        used = {"prompt_tokens": len(request.payload.request.prompt), "sampled_tokens": sampled}
    pool.endings.append(Ending(request, result, used=used))


def stop_waiting(pool: Pool, sampling: Request) -> None:
    waiting = pool.samplings.waiting
    del waiting[sampling.tenant][sampling.id]
    if not waiting[sampling.tenant]:
        del waiting[sampling.tenant]


def pass_turn(pool: Pool, request: Request, now: float) -> None:
    queue = pool.queues[request.adapter]
    queue.requests.remove(request)
    queue.position, queue.used = max(queue.position, request.seq), now


def discard(pool: Pool, name: str) -> None:
    """Have the ranks' copy deleted. An adapter is then rebuilt from its snapshot and the log."""
    if forget_copy(pool, name):
        pool.discarded.append(name)


def forget_copy(pool: Pool, name: str) -> bool:
    """Whether there was one."""
    if queue := pool.queues.get(name):
        queue.unsaved_requests, queue.unsaved_seconds, queue.snapshot_wanted = 0, 0.0, False
        queue.requests = [request for request in queue.requests if not request.replay]
        for request in queue.requests:
            request.results = []
    return pool.copies.pop(name, None) is not None


def review_snapshot(pool: Pool, queue: AdapterQueue, now: float, leaving: bool = False) -> None:
    """Snapshots bound the replay after a crash, and let the log be trimmed."""
    settings = pool.settings
    much = queue.unsaved_requests >= settings.snapshot_requests or queue.unsaved_seconds >= settings.snapshot_seconds
    possible = queue.unsaved_requests > 0 and now >= queue.snapshot_after
    queue.snapshot_wanted = possible and (much or leaving or pool.draining)


def given_up_error() -> RankError:
    return RankError(
        f"The pool's ranks died, hung or ran out of memory {FATAL_CRASHES} times over this request, running alone, "
        "so it was given up. It has changed nothing."
    )


def _without(gradient: Gradient, request: Request) -> Gradient:
    """What is left if the request does not take effect. A number that was used up may have been meant for a pass."""
    return gradient._replace(incomplete=True) if request.kind in ("forward_backward", "skip") else gradient
