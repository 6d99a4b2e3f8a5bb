"""Takes a snapshot or a checkpoint through its stages: written, perhaps exported, published, and cleared up after."""

import bisect

from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex
from pissa_serve.clients.errors import PissaError, StorageError
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.endings import discard, pass_turn, review_snapshot
from pissa_serve.service.pools.planning.faults import fail_or_postpone, is_passing, postpone
from pissa_serve.service.pools.planning.sampling import samplers_in
from pissa_serve.service.pools.planning.state import AdapterQueue, Copy, Files, Pool, Request, Write
from pissa_serve.service.records.entries import Ending, checkpoint_id

RETRY_SECONDS = 10


def apply_begin(pool: Pool, call: calls.BeginWrite, outcome: calls.Begun | PissaError, now: float) -> None:
    queue, request = call.queue, call.request
    if isinstance(outcome, PissaError):
        if request and request.kind == "save":
            fail_or_postpone(pool, request, outcome, now)
        else:
            _snapshot_failed(pool, queue, request, outcome, now)
        return
    pool.writes.append(outcome.write)
    queue.writes.append(outcome.write)
    pool.copies[queue.id].fetched = False
    if outcome.frozen:
        pool.copies[outcome.frozen] = Copy(outcome.frozen, used=now)
    if request is None:
        queue.unsaved_requests, queue.unsaved_seconds, queue.snapshot_wanted = 0, 0.0, False
    elif request.kind == "save":
        pass_turn(pool, request, now)


def apply_written(pool: Pool, location: str, index: CheckpointIndex | PissaError, now: float) -> None:
    [write] = [write for write in pool.writes if write.weights == location]
    if isinstance(index, PissaError):
        write_failed(pool, write, index, now)
    else:
        write.stage, write.index = "written", index


def apply_exported(pool: Pool, write: Write, files: Files | PissaError, now: float) -> None:
    if isinstance(files, PissaError):
        write_failed(pool, write, files, now)
    else:
        write.stage, write.files = "exported", files


def apply_published(pool: Pool, write: Write, now: float) -> None:
    if write.request and write.is_snapshot:
        confirm_start(pool, write.request, now)
    elif write.request:
        del pool.requests[write.request.id]
    write.stage, write.published = "ended", True
    if not write.is_snapshot:
        remove_write(pool, write)


def confirm_start(pool: Pool, request: Request, now: float) -> None:
    """The records have the creation or the load, and its answer."""
    copy = pool.copies[request.adapter]
    assert copy.start
    pool.queues[request.adapter].gradient = copy.start.gradient
    copy.stage, copy.request, copy.start = "ready", None, None
    pass_turn(pool, request, now)
    del pool.requests[request.id]


def write_failed(pool: Pool, write: Write, error: PissaError, now: float) -> None:
    write.stage, save = "ended", write.request
    if save is None or write.is_snapshot:
        _snapshot_failed(pool, write.queue, write.request, error, now)
        return
    if is_passing(save, error) and not save.cancelled:
        _put_back(pool, write.queue, save)  # a sampler's copy stays, so that in-flight samples go on meanwhile
        postpone(save, error, now)
        return
    if checkpoint_id(save.id) not in samplers_in(pool.samplings.running.values()):
        discard(pool, checkpoint_id(save.id))
    pool.endings.append(Ending(save, error))


def remove_write(pool: Pool, write: Write) -> None:
    pool.writes.remove(write)
    write.queue.writes.remove(write)


def _put_back(pool: Pool, queue: AdapterQueue, save: Request) -> None:
    """As after a crash: no snapshot has passed it, so if the adapter has changed since, a replay leads back to it."""
    copy = pool.copies.get(queue.id)
    if copy and copy.stage != "creating" and queue.applied > save.seq:
        discard(pool, queue.id)
    for later in queue.requests:
        later.locating, later.start = False, None  # by their turn, the snapshot may be another
    bisect.insort(queue.requests, save, key=lambda each: each.seq)


def _snapshot_failed(pool: Pool, queue: AdapterQueue, start: Request | None, error: PissaError, now: float) -> None:
    if start:
        discard(pool, queue.id)
        if isinstance(error, StorageError):  # the server's own store, wherever the weights came from
            postpone(start, error, now)
        else:
            fail_or_postpone(pool, start, error, now)
    elif queue.id in pool.copies:
        queue.unsaved_requests += pool.settings.snapshot_requests  # so that it is due again after the pause
        queue.snapshot_after = now + RETRY_SECONDS
        review_snapshot(pool, queue, now)
