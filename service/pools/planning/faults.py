"""A passing fault never fails a request. It waits, says why and is tried again, and its adapter's later ones follow."""

from pissa_serve.actors.distributed.refusals import NoRoomError, OtherBaseError, StorageRefusedError
from pissa_serve.clients.errors import NotFoundError, PissaError, StorageError, UnavailableError
from pissa_serve.service.pools.planning.endings import discard, fail
from pissa_serve.service.pools.planning.state import STARTS, AdapterQueue, Pool, Request

MAX_PAUSE_SECONDS = 8


def is_passing(request: Request, error: PissaError) -> bool:
    """Whether time, or the operator, can mend it. Otherwise the request's own content is the cause."""
    if isinstance(error, NoRoomError):  # an adapter that exists has fitted before
        return request.inherited or request.kind not in ("create", "sample")
    if isinstance(error, OtherBaseError):
        return request.inherited
    if isinstance(error, StorageRefusedError) and request.kind in STARTS and request.reads_tenants_choice:
        return False
    return isinstance(error, StorageError | UnavailableError)


def fail_or_postpone(pool: Pool, request: Request, error: PissaError, now: float) -> None:
    """For a request that is still in its place."""
    if is_passing(request, error):
        postpone(request, error, now)
    else:
        fail(pool, request, error, now)


def refused_in_turn(pool: Pool, queue: AdapterQueue, error: PissaError, now: float) -> None:
    """The queue's first request was in a pass or a step. If its copy could not be had, that is made anew."""
    if not isinstance(error, NotFoundError | StorageError | UnavailableError):
        fail(pool, queue.requests[0], error, now)
        return
    discard(pool, queue.id)
    for request in queue.unanswered:
        postpone(request, error, now)


def postpone(request: Request, error: PissaError, now: float) -> None:
    request.obstacle = str(error)
    request.retry_at = now + min(2**request.retries, MAX_PAUSE_SECONDS)
    request.retries = min(request.retries + 1, MAX_PAUSE_SECONDS)


def is_resting(queue: AdapterQueue) -> bool:
    """Nothing passes a save that is being tried again: each failure would undo that work."""
    retried = any(write.request and write.request.retries for write in queue.writes)
    return retried or any(request.retry_at for request in queue.unanswered)


def obstacles(pool: Pool) -> dict[str, str]:
    """Why requests wait, by adapter, and for sampling by request."""
    postponed = [request for request in pool.requests.values() if request.obstacle and not request.cancelled]
    reasons, samplers = {}, {}
    for request in postponed:
        reason = f"The {request.kind} {request.id} is kept, and will be tried again: {request.obstacle}"
        reasons[request.adapter or request.id] = reason
        if request.kind == "sample" and request.payload and request.payload.frozen:
            samplers[request.payload.frozen.id] = reason
    for waiting in pool.samplings.waiting.values() if samplers else ():
        for request in waiting.values():
            if request.payload and request.payload.frozen and request.payload.frozen.id in samplers:
                reasons.setdefault(request.id, samplers[request.payload.frozen.id])
    return reasons
