"""The calls that serve one adapter alone: everything but passes and steps."""

from itertools import takewhile

from pissa_serve.clients.schemas.checkpoints import EXPORTS
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.blame import is_given_up
from pissa_serve.service.pools.planning.calls import Call
from pissa_serve.service.pools.planning.copies import create_call, fetch_call, is_usable
from pissa_serve.service.pools.planning.faults import is_resting
from pissa_serve.service.pools.planning.state import STARTS, AdapterQueue, Copy, Pool, Request
from pissa_serve.service.records.entries import checkpoint_id

MAX_WRITES = 8
"""Each holds a copy of its adapter in host memory."""
KEPT_FOR_SNAPSHOTS = 2
MAX_EXPORTS = 2
MAX_DISMISSED = 500


def adapter_call(pool: Pool, queue: AdapterQueue, now: float) -> Call | None:
    """None: it has nothing to do, must wait, or is ready for a pass or a step."""
    copy = pool.copies.get(queue.id)
    if queue.failure:
        return _delete_call(queue, copy)
    if copy and queue.snapshot_wanted and (call := _snapshot_call(pool, queue, copy)):
        return call
    if not queue.requests or pool.draining:
        return None
    request = queue.requests[0]
    if queue.at_gap:
        overdue = now - max(queue.used, request.arrived) > pool.settings.gap_seconds
        return calls.CloseGap((), queue) if overdue else None
    if copy and copy.request is request and request.kind in STARTS:
        return _confirm_call(pool, queue, copy, request)
    if will_not_run(request):
        return calls.Dismiss(_dismissed(queue))
    if queue.tenant in pool.paused or is_resting(queue):
        return None
    if request.kind == "delete":
        return _delete_call(queue, copy)
    if request.kind in STARTS:
        return _start_call(pool, queue, copy, request)
    if copy is None:
        # A snapshot under way would trim the requests that are about to be replayed.
        return None if any(write.is_snapshot for write in queue.writes) else create_call(pool, queue.id, request)
    if not is_usable(pool, copy):
        return fetch_call(copy)
    return _save_call(pool, queue, request) if request.kind == "save" else None


def ready_request(pool: Pool, queue: AdapterQueue) -> Request | None:
    """Its first request, if the ranks could take that now."""
    if not queue.requests or queue.at_gap or queue.tenant in pool.paused or will_not_run(queue.requests[0]):
        return None
    return queue.requests[0] if is_usable(pool, pool.copies.get(queue.id)) and not is_resting(queue) else None


def will_not_run(request: Request) -> bool:
    return request.cancelled or request.kind == "skip" or (is_given_up(request) and request.kind != "delete")


def _dismissed(queue: AdapterQueue) -> list[Request]:
    """All that follow each other without a gap, so that a cancelled queue takes few commits."""
    first = queue.requests[0]
    if first.kind == "create":
        return [first]
    places = enumerate(queue.requests[:MAX_DISMISSED], first.seq)
    return [request for _, request in takewhile(lambda pair: pair[1].seq == pair[0] and will_not_run(pair[1]), places)]


def _delete_call(queue: AdapterQueue, copy: Copy | None) -> Call | None:
    if queue.writes or (copy and copy.stage == "creating"):
        return None
    return calls.Drop((), queue.id) if copy else calls.EndAdapter((), queue)


def _start_call(pool: Pool, queue: AdapterQueue, copy: Copy | None, request: Request) -> Call | None:
    """The old copy goes only once the new weights have been found fit for the adapter."""
    if request.payload is None:
        return calls.Read([request])
    if queue.writes or (copy and copy.stage == "creating"):
        return None
    return calls.Drop((), queue.id) if copy and request.start else create_call(pool, queue.id, request)


def _confirm_call(pool: Pool, queue: AdapterQueue, copy: Copy, request: Request) -> Call | None:
    """Stored weights may change later, so they are snapshotted before the answer."""
    if copy.stage != "unconfirmed" or copy.start is None or queue.writes:
        return None
    if copy.start.origin is None:
        return calls.Confirm([request], copy.start)
    return calls.BeginWrite([request], queue, request) if _may_write(pool, for_request=True) else None


def _snapshot_call(pool: Pool, queue: AdapterQueue, copy: Copy) -> Call | None:
    """A snapshot must not pass a checkpoint that is being written: after a crash that is made again by replay."""
    if queue.writes or not _may_write(pool, for_request=False):
        return None
    return calls.BeginWrite(queue.unanswered, queue, None) if is_usable(pool, copy) else fetch_call(copy)


def _save_call(pool: Pool, queue: AdapterQueue, request: Request) -> Call | None:
    if request.payload is None:
        return calls.Read([request])
    # Since a snapshot cannot pass a save, a stream of saves must leave it a turn.
    if queue.snapshot_wanted or not _may_write(pool, for_request=True):
        return None
    # One at a time for each name, so that an earlier one never overwrites a later one, even when it is tried again.
    under_way = [write.request.payload for write in queue.writes if write.request and not write.is_snapshot]
    if request.payload.name and any(save.name == request.payload.name for save in under_way):
        return None
    if request.payload.format in EXPORTS:
        exports = [write for write in pool.writes if write.is_export]
        if len(exports) >= MAX_EXPORTS or any(write.queue is queue for write in exports):
            return None
    freeze = request.payload.format == "sampler" and pool.can_swap and checkpoint_id(request.id) not in pool.copies
    return calls.BeginWrite([request], queue, request, freeze)


def _may_write(pool: Pool, for_request: bool) -> bool:
    writing = [write for write in pool.writes if write.stage == "writing"]
    asked_for = sum(write.request is not None for write in writing)
    return len(writing) < MAX_WRITES and (not for_request or asked_for < MAX_WRITES - KEPT_FOR_SNAPSHOTS)
