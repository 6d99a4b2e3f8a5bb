"""Applies what a call has brought, and what has ended beside it, to the pool's state."""

from collections.abc import Mapping
from typing import Any

from pissa_serve.actors.training.calls import News
from pissa_serve.clients.errors import JobCancelledError, PissaError
from pissa_serve.service.pools.planning import calls, write_outcomes
from pissa_serve.service.pools.planning.arrivals import cancel, tick
from pissa_serve.service.pools.planning.blame import any_suspect
from pissa_serve.service.pools.planning.calls import Call
from pissa_serve.service.pools.planning.endings import discard, fail, forget_copy, given_up_error
from pissa_serve.service.pools.planning.faults import fail_or_postpone
from pissa_serve.service.pools.planning.passes import cut
from pissa_serve.service.pools.planning.planner import STEPS
from pissa_serve.service.pools.planning.state import PASSES, STARTS, Copy, Pool, Request
from pissa_serve.service.pools.planning.turn_outcomes import apply_generate, apply_step, apply_train


def apply(pool: Pool, call: Call, outcome: Any, seconds: float, now: float) -> None:
    """`outcome` is what the call's class describes, and `seconds` how long it took."""
    _count(pool, call)
    match call:
        case calls.Tick():
            tick(pool, outcome, now)
        case calls.Read():
            _apply_read(pool, call, outcome)
        case calls.Train():
            apply_train(pool, call, outcome, seconds, now)
        case calls.Step():
            apply_step(pool, call, outcome, now)
        case calls.Generate():
            apply_generate(pool, call, outcome, now)
        case calls.Dismiss():
            for request in call.requests:
                fail(pool, request, _why_dismissed(request), now)
        case calls.Commit():
            _apply_commit(pool, call, outcome)
        case calls.CloseGap(queue=queue) if outcome:
            queue.position, queue.gradient = queue.requests[0].seq - 1, queue.gradient._replace(incomplete=True)
        case calls.CloseGap(queue=queue):
            queue.used = now  # the next look at the log finds what has come
        case calls.Locate(requests=[request]):
            request.locating = True
        case calls.Create(requests=[request]):
            request.start = None
            pool.copies[call.name] = Copy(call.name, now, "creating", request=request, start=call.start)
            pool.creating.append(pool.copies[call.name])
            if outcome:
                _apply_created(pool, call.name, outcome, now)
        case calls.Fetch():
            call.copy.stage = "fetching"
            if outcome:
                _apply_fetched(pool, call.copy.name, outcome)
        case calls.Drop() if call.name in pool.discarded:
            pool.discarded.remove(call.name)
        case calls.Drop():
            forget_copy(pool, call.name)
        case calls.Confirm(requests=[request]) if outcome:
            fail(pool, request, outcome, now)
        case calls.Confirm(requests=[request]):
            write_outcomes.confirm_start(pool, request, now)
        case calls.EndAdapter():
            for request in pool.queues.pop(call.queue.id).requests:
                del pool.requests[request.id]
        case calls.BeginWrite():
            write_outcomes.apply_begin(pool, call, outcome, now)
        case calls.Export():
            call.write.stage = "exporting"
        case calls.Publish() if outcome:
            write_outcomes.write_failed(pool, call.write, outcome, now)
        case calls.Publish():
            write_outcomes.apply_published(pool, call.write, now)
        case calls.Clear():
            call.write.stage = "clearing"


def apply_news(pool: Pool, news: News, now: float) -> None:
    """Of the ranks' transfers."""
    pool.can_swap = news.can_swap
    for name, tier in news.moved.items():
        if copy := pool.copies.get(name):
            copy.tier = tier
    for name, error in news.created.items():
        _apply_created(pool, name, error, now)
    for name, error in news.fetched.items():
        _apply_fetched(pool, name, error)
    for location, index in news.saved.items():
        write_outcomes.apply_written(pool, location, index, now)


def apply_transfer_end(pool: Pool, end: calls.TransferEnd, now: float) -> None:
    """Of the coordinator's own transfers."""
    match end:
        case calls.Located(request) if not request.locating:
            pass  # a save has been put back before it
        case calls.Located(request, PissaError() as error):
            request.locating = False
            _fail_if_waiting(pool, request, error, now)
        case calls.Located(request, start) if not isinstance(start, PissaError):
            request.locating, request.start = False, start
        case calls.Exported(write, files):
            write_outcomes.apply_exported(pool, write, files, now)
        case calls.Cleared(write):
            write_outcomes.remove_write(pool, write)


def _count(pool: Pool, call: Call) -> None:
    """What the planner needs to know of the calls so far, to keep each from starving."""
    if call.requests and not isinstance(call, calls.Train | calls.Generate):
        payer = STEPS if isinstance(call, calls.Step) else call.requests[0].tenant
        pool.quick_calls[payer] = pool.quick_calls.get(payer, 0) + 1
    if isinstance(call, calls.Create | calls.BeginWrite):
        pool.suspect_was_last = any_suspect(call.requests)
    elif isinstance(call, calls.Train | calls.Step | calls.Generate) and any_suspect(call.requests):
        pool.suspect_was_last = True


def _apply_read(pool: Pool, call: calls.Read, payloads: Mapping[str, Any]) -> None:
    for request in call.requests:
        request.payload, request.packed = payloads.get(request.id), None
        if request.payload is None:
            cancel(pool, request)
        elif request.kind in PASSES:
            request.pieces = cut(request.payload.columns, request.payload.loss, pool.capacity)


def _apply_commit(pool: Pool, call: calls.Commit, overtaken: set[str]) -> None:
    pool.endings.clear()
    for ending in call.endings:
        del pool.requests[ending.request.id]
        if ending.changed and ending.request.id in overtaken:
            # The ranks have done what the log does not hold, so their copy must be rebuilt without it.
            assert ending.gradient_if_cancelled is not None
            pool.queues[ending.request.adapter].gradient = ending.gradient_if_cancelled
            discard(pool, ending.request.adapter)


def _apply_created(pool: Pool, name: str, error: PissaError | None, now: float) -> None:
    copy = pool.copies[name]
    request, start = copy.request, copy.start
    assert request and start
    pool.creating.remove(copy)
    if error:
        del pool.copies[name]
        _fail_if_waiting(pool, request, error, now)
        return
    if request.kind in STARTS:
        copy.stage = "unconfirmed"
    else:
        copy.stage, copy.request, copy.start, copy.used = "ready", None, None, now
        request.obstacle = request.obstacle if request.kind == "save" else None
    if queue := pool.queues.get(name):
        replays = [Request(**vars(logged), arrived=now) for logged in start.replay]
        queue.applied, queue.requests = start.seq, sorted(replays + queue.requests, key=lambda each: each.seq)


def _apply_fetched(pool: Pool, name: str, error: PissaError | None) -> None:
    """An adapter that cannot be read back is rebuilt. For a sampler, the requests that use it get the error."""
    if (copy := pool.copies.get(name)) and copy.stage == "fetching":
        copy.stage, copy.fetched = "ready", True
        if error and name in pool.queues:
            discard(pool, name)


def _fail_if_waiting(pool: Pool, request: Request, error: PissaError, now: float) -> None:
    """A request for which a transfer was begun may have been cancelled since."""
    if request.id in pool.requests and not request.cancelled:
        fail_or_postpone(pool, request, error, now)


def _why_dismissed(request: Request) -> PissaError | None:
    if request.cancelled:
        return JobCancelledError("The request was cancelled.")
    return None if request.kind == "skip" else given_up_error()
