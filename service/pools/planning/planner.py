"""The pool's next call, as a pure function of its state and the time."""

from collections.abc import Iterator, Sequence

from pissa_serve.actors.training.calls import RunSampling
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.adapters import adapter_call, ready_request
from pissa_serve.service.pools.planning.blame import any_suspect, in_transfers
from pissa_serve.service.pools.planning.calls import Call
from pissa_serve.service.pools.planning.passes import is_step, step_call
from pissa_serve.service.pools.planning.sampling import preparing_call, refetch_call, sampling_batch
from pissa_serve.service.pools.planning.state import PASSES, AdapterQueue, Pool, Request
from pissa_serve.service.pools.planning.turns import turn_call

POLL_SECONDS = 0.01
QUICK_CALLS = 4
"""So many of a tenant's calls may go before the next turn. With nobody waiting for a turn there is no limit."""
STEPS = ""
"""Whom steps are counted against, since one call takes all tenants'."""


def next_call(pool: Pool, now: float) -> Call:
    """First what has been left over, then quick calls within their limit, and then a pass or a turn of sampling."""
    if call := _follow_up(pool, now):
        return call
    transfers = in_transfers(pool)
    if any_suspect(transfers):
        return _wait(pool, now)  # nothing else may share its next crash

    queues = [queue for queue in pool.queues.values() if queue.requests or queue.snapshot_wanted]
    ready = [] if pool.draining else [queue for queue in queues if _is_ready_to_train(pool, queue)]
    sampling = [] if pool.draining else sampling_batch(pool)
    quick = list(_quick_calls(pool, queues, now))
    suspected = [any_suspect(sampling), *(any_suspect(queue.unanswered) for queue in ready)]
    if any(suspected) or any(any_suspect(call.requests) for _, call in quick):
        quick, ready, sampling = _around_suspects(pool, bool(transfers), quick, ready, sampling)

    if steps := [queue for queue in ready if is_step(queue)]:
        quick.append((STEPS, step_call(steps)))
    tenant, call = min(quick, key=lambda pair: pool.quick_calls.get(pair[0], 0), default=(STEPS, None))
    if call and pool.quick_calls.get(tenant, 0) < QUICK_CALLS:
        return call
    turn = turn_call(pool, [queue for queue in ready if not is_step(queue)], sampling, now)
    if turn and not (call and isinstance(turn, calls.Wait)):
        return turn
    return call or _wait(pool, now)


def is_drained(pool: Pool) -> bool:
    """Whether all that can be written has been, so that the next start replays nothing."""
    return not (pool.endings or pool.writes or any(queue.snapshot_wanted for queue in pool.queues.values()))


def _follow_up(pool: Pool, now: float) -> Call | None:
    """Calls that finish what others began."""
    if pool.endings:
        return calls.Commit((), tuple(pool.endings))
    if pool.samplings.cancelled:
        return calls.Generate((), RunSampling((), 0, tuple(pool.samplings.cancelled)), None)
    if pool.discarded:
        return calls.Drop((), pool.discarded[0])
    for write in pool.writes:
        requests = [write.request] if write.request else []
        if write.stage == "written" and write.is_export:
            return calls.Export(requests, write)
        if write.stage in ("written", "exported"):
            start = pool.copies[write.queue.id].start if write.is_snapshot and write.request else None
            return calls.Publish(requests, write, start)
        if write.stage == "ended":
            return calls.Clear((), write)
    return calls.Tick(()) if now >= pool.next_tick else None


def _is_ready_to_train(pool: Pool, queue: AdapterQueue) -> bool:
    request = ready_request(pool, queue)
    return request is not None and request.kind in (*PASSES, "optim_step")


def _quick_calls(pool: Pool, queues: Sequence[AdapterQueue], now: float) -> Iterator[tuple[str, Call]]:
    """Those that serve one tenant and take no turn. The adapter served longest ago comes first."""
    for queue in sorted(queues, key=lambda queue: queue.used):
        if call := adapter_call(pool, queue, now):
            yield queue.tenant, call
    if pool.draining:
        return
    for tenant in pool.samplings.waiting:
        if tenant not in pool.paused and (call := preparing_call(pool, tenant)):
            yield tenant, call
    if call := refetch_call(pool):
        yield STEPS, call


def _around_suspects(
    pool: Pool, transfers: bool, quick: list[tuple[str, Call]], ready: list[AdapterQueue], sampling: list[Request]
) -> tuple[list[tuple[str, Call]], list[AdapterQueue], list[Request]]:
    """A suspect waits until the ranks have no transfer, and new transfers wait until it has had its turn."""

    def may_go(call: Call) -> bool:
        if not isinstance(call, calls.Create | calls.BeginWrite):
            return True
        return not transfers if any_suspect(call.requests) else pool.suspect_was_last

    quick = [(tenant, call) for tenant, call in quick if may_go(call)]
    if not transfers:
        return quick, ready, sampling
    return quick, [q for q in ready if not any_suspect(q.unanswered)], [] if any_suspect(sampling) else sampling


def _wait(pool: Pool, now: float) -> Call:
    writing = any(write.stage == "writing" for write in pool.writes)
    fetching = any(copy.stage == "fetching" for copy in pool.copies.values())
    if pool.creating or writing or fetching or not pool.can_swap:
        return calls.Wait((), POLL_SECONDS, poll=True)
    return calls.Wait((), pool.next_tick - now, poll=False)
