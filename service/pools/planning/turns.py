"""Gives the ranks' next turn to a pass or to sampling."""

from collections.abc import Sequence

from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.calls import Call, Share
from pissa_serve.service.pools.planning.passes import pass_call, pass_candidate, within_memory
from pissa_serve.service.pools.planning.sampling import generate_call
from pissa_serve.service.pools.planning.scheduler import Candidate
from pissa_serve.service.pools.planning.state import AdapterQueue, Pool, Request

SWAP_TURNS = 4
"""An adapter that is off the device gives way to those on it for at most so many turns."""
OVERDUE_TURNS = 4
MAX_PREFETCH = 16
QUIET_SECONDS = 0.05
"""A pass with room left waits for more while requests keep coming this close together, at most as long as one takes."""

Offer = Candidate[AdapterQueue | None]
"""A queue's next piece; or, with no queue, a tenant's claim to a turn of sampling."""


def turn_call(pool: Pool, ready: Sequence[AdapterQueue], sampling: list[Request], now: float) -> Call | None:
    """`ready` are the queues whose first request is a pass, and `sampling` is what a turn of sampling would hold."""
    queues = sorted(within_memory(pool, ready), key=lambda queue: queue.waiting_since)
    offers = _offers(pool, _worth_a_swap(pool, queues), sampling)
    if not (chosen := pool.scheduler.choose(offers)):
        return None
    waiting = frozenset(each.tenant for each in offers) | {queue.tenant for queue in queues}
    share = Share(chosen[0].tenant, waiting, _overdue(pool, offers, chosen))
    if not (running := [offer.item for offer in chosen if offer.item]):
        return generate_call(pool, sampling, share)
    if len(chosen) == len(offers) and _more_is_coming(pool, chosen, running, now):
        return calls.Wait((), QUIET_SECONDS / 5, poll=False)
    passed_over = set(queues).difference(running)
    prefetch = [queue.id for queue in queues if queue in passed_over and pool.copies[queue.id].tier == "host"]
    return pass_call(running, pool.micro_batch_tokens, prefetch[:MAX_PREFETCH], share)


def _worth_a_swap(pool: Pool, queues: list[AdapterQueue]) -> list[AdapterQueue]:
    """Those on the device, and those that have given way long enough or whose tenant is a whole pass behind."""
    on_device = {queue for queue in queues if pool.copies[queue.id].tier == "device"}
    if len(on_device) in (0, len(queues)):
        return queues
    behind = min(pool.scheduler.lead(queue.tenant) for queue in on_device) - pool.capacity.pass_tokens

    def due(queue: AdapterQueue) -> bool:
        return pool.turn - queue.waiting_since >= SWAP_TURNS or pool.scheduler.lead(queue.tenant) <= behind

    return [queue for queue in queues if queue in on_device or due(queue)]


def _offers(pool: Pool, queues: list[AdapterQueue], sampling: list[Request]) -> list[Offer]:
    """In the order in which each tenant wants them: its sampling and its training take turns."""
    before: list[Offer] = []
    after: list[Offer] = []
    for tenant in dict.fromkeys(request.tenant for request in sampling):
        trained_last = pool.trained_at.get(tenant, 0) >= pool.samplings.turn
        (before if trained_last else after).append(Candidate(None, tenant, "sample", 0, alone=True))
    return [*before, *(pass_candidate(pool, queue) for queue in queues), *after]


def _overdue(pool: Pool, offers: list[Offer], chosen: list[Offer]) -> frozenset[str]:
    """Tenants who have long been waiting for another kind of turn than this."""
    since = ((offer, offer.item.waiting_since if offer.item else pool.samplings.turn) for offer in offers)
    late = {o.tenant for o, turn in since if o.kind != chosen[0].kind and pool.turn - turn >= OVERDUE_TURNS}
    return frozenset(late - {chosen[0].tenant})


def _more_is_coming(pool: Pool, chosen: list[Offer], running: list[AdapterQueue], now: float) -> bool:
    room = pool.capacity.pass_tokens - sum(offer.load for offer in chosen)
    if chosen[0].alone or room < chosen[0].load or now - pool.last_arrival > QUIET_SECONDS:
        return False
    if now - min(queue.requests[0].arrived for queue in running) > min(pool.pass_seconds, 10 * QUIET_SECONDS):
        return False
    recent = now - 1 - pool.pass_seconds
    return any(not queue.requests and queue.used > recent for queue in pool.queues.values())
