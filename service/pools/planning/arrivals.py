"""What comes to a pool from outside: requests, cancels and the passing of time."""

import bisect
import math

from pissa_serve.clients.errors import JobCancelledError
from pissa_serve.service.pools.planning.blame import is_given_up
from pissa_serve.service.pools.planning.endings import discard, end_sampling, given_up_error, review_snapshot
from pissa_serve.service.pools.planning.sampling import samplers_in, upcoming
from pissa_serve.service.pools.planning.state import AdapterQueue, Pool, Request
from pissa_serve.service.records.entries import Logged, Standing

TICK_SECONDS = 1.0
PACKED_AHEAD = 4
"""Further back in a queue, even a small payload is left in the log."""
MAX_UNUSED_SAMPLERS = 32
UNUSED_SECONDS = 120


def open_queue(pool: Pool, adapter_id: str, tenant: str, standing: Standing, now: float) -> None:
    pool.queues[adapter_id] = AdapterQueue(adapter_id, tenant, standing.position, standing.gradient, used=now)


def arrive(pool: Pool, logged: Logged, now: float, packed: bytes | None = None) -> None:
    """Its adapter's queue must be open."""
    request = pool.requests[logged.id] = Request(**vars(logged), arrived=now)
    pool.last_arrival = now
    if request.kind == "sample":
        pool.samplings.waiting.setdefault(request.tenant, {})[request.id] = request
        if request.cancelled:
            cancel(pool, request)
        elif is_given_up(request):
            end_sampling(pool, request, given_up_error())
        return
    queue = pool.queues[request.adapter]
    if not queue.requests:
        queue.waiting_since = pool.turn
    if len(queue.requests) < PACKED_AHEAD:
        request.packed = packed
    bisect.insort(queue.requests, request, key=lambda each: each.seq)


def cancel(pool: Pool, request: Request) -> None:
    """The log has it as cancelled. An adapter's request keeps its place until its turn comes."""
    samplings = pool.samplings
    request.cancelled = True
    if request.id in samplings.running:
        samplings.cancelled.append(request.id)
    if request.id in samplings.running or request.id in samplings.waiting.get(request.tenant, ()):
        end_sampling(pool, request, JobCancelledError("The request was cancelled."))


def release(pool: Pool, adapter_id: str) -> None:
    """Treat it as if it had been idle for long."""
    if queue := pool.queues.get(adapter_id):
        queue.used = -math.inf


def begin_draining(pool: Pool, now: float) -> None:
    pool.draining = True
    for queue in pool.queues.values():
        queue.snapshot_after = now  # one that has just failed gets a last try
        review_snapshot(pool, queue, now)


def tick(pool: Pool, paused: set[str], now: float) -> None:
    pool.paused, pool.next_tick = paused, now + TICK_SECONDS
    pool.quick_calls.clear()
    for request in pool.requests.values():
        if request.retry_at and now >= request.retry_at:
            request.retry_at = None
    for queue in list(pool.queues.values()):
        copy = pool.copies.get(queue.id)
        idle = not queue.requests and (copy is None or now - queue.used > pool.settings.idle_seconds)
        review_snapshot(pool, queue, now, leaving=idle)
        if idle and not (queue.writes or queue.unsaved_requests or copy in pool.creating):
            discard(pool, queue.id)
            del pool.queues[queue.id]
    _discard_unused_samplers(pool, now)


def _discard_unused_samplers(pool: Pool, now: float) -> None:
    """Each can be read again from its checkpoint."""
    waiting = [request for tenant in pool.samplings.waiting for request in upcoming(pool, tenant)]
    in_use = samplers_in([*pool.samplings.running.values(), *waiting])
    samplers = (copy for copy in pool.copies.values() if copy.name not in pool.queues and copy.stage != "creating")
    unused = sorted((copy for copy in samplers if copy.name not in in_use), key=lambda copy: copy.used, reverse=True)
    for place, copy in enumerate(unused):
        if place >= MAX_UNUSED_SAMPLERS or now - copy.used > UNUSED_SECONDS:
            discard(pool, copy.name)
