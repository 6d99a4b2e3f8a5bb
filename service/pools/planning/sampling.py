"""The calls that sample. Requests are admitted as the key-value cache has room, and advanced a few tokens a turn."""

from collections import Counter, deque
from collections.abc import Iterable
from itertools import islice

from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.training.calls import RunSampling
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.blame import any_suspect, is_suspect
from pissa_serve.service.pools.planning.calls import Call, Share
from pissa_serve.service.pools.planning.copies import create_call, fetch_call, is_usable
from pissa_serve.service.pools.planning.state import Pool, Request

STEPS = 4
"""Tokens for each sample at one turn."""
LIKELY_TOKENS = 256
"""How long a sample is taken to get, unless its limit is lower."""
READ_AHEAD, SAMPLERS_AHEAD = 256, 4
"""So many of a tenant's waiting requests are read, and so many of their samplers brought to the ranks."""


def sampler_of(request: Request) -> str | None:
    """None: the bare base."""
    return request.payload.frozen.id if request.payload.frozen else None


def upcoming(pool: Pool, tenant: str) -> list[Request]:
    return list(islice(pool.samplings.waiting[tenant].values(), READ_AHEAD))


def samplers_in(requests: Iterable[Request]) -> dict[str, Request]:
    """Each with the first of these that uses it."""
    firsts: dict[str, Request] = {}
    for request in requests:
        if request.payload and (name := sampler_of(request)):
            firsts.setdefault(name, request)
    return firsts


def preparing_call(pool: Pool, tenant: str) -> Call | None:
    """What the tenant's waiting requests need before they can be admitted."""
    requests = upcoming(pool, tenant)
    if unread := [request for request in requests if request.payload is None]:
        return calls.Read([request for request in unread if is_suspect(request)][:1] or unread)
    firsts = samplers_in(requests).items()
    wanted = ((name, first) for name, first in firsts if not first.retry_at and not _awaits_save(pool, first))
    for name, request in islice(wanted, SAMPLERS_AHEAD):
        copy = pool.copies.get(name)
        if call := fetch_call(copy) if copy else create_call(pool, name, request):
            return call
    return None


def refetch_call(pool: Pool) -> Call | None:
    """For a running request's sampler that had to make way."""
    fetches = (fetch_call(pool.copies[name]) for name in samplers_in(pool.samplings.running.values()))
    return next(filter(None, fetches), None)


def sampling_batch(pool: Pool) -> list[Request]:
    """Those that a turn of sampling would advance: the running ones, and then the new. Empty if there can be none.

    The tenant that holds the least cache for its weight is admitted first, and while it does not fit, nobody passes
    it. One that holds none always gets in: the ranks can pause another's samples for it.
    """
    batch = list(pool.samplings.running.values())
    if not all(_has_sampler(pool, request) for request in batch):
        return []
    held, prompt_tokens = Counter[str](), 0
    for request in batch:
        held[request.tenant] += _likely_tokens(request)
    waiting = {
        tenant: deque(request for request in upcoming(pool, tenant) if _may_start(pool, request))
        for tenant in pool.samplings.waiting
        if tenant not in pool.paused
    }

    def served(tenant: str) -> tuple[float, float]:
        return held[tenant] / pool.scheduler.weight(tenant), pool.scheduler.lead(tenant)

    while any(waiting.values()) and prompt_tokens < pool.capacity.pass_tokens and not any_suspect(batch[:1]):
        tenant = min(filter(waiting.get, waiting), key=served)
        request = waiting[tenant].popleft()
        too_large = held[tenant] and held.total() + _likely_tokens(request) > pool.capacity.cache_tokens
        if too_large or (batch and is_suspect(request)):
            break
        batch.append(request)
        held[tenant] += _likely_tokens(request)
        prompt_tokens += len(request.payload.request.prompt) + len(request.payload.request.prompt_targets)
    return batch


def generate_call(pool: Pool, batch: list[Request], share: Share) -> Call:
    new = batch[len(pool.samplings.running) :]
    works = [
        SampleWork(each.id, sampler_of(each), each.payload.request, each.payload.seed, each.tenant) for each in new
    ]
    return calls.Generate(batch, RunSampling(works, STEPS), share)


def _awaits_save(pool: Pool, request: Request) -> bool:
    """In-flight weights have their copy once their save begins, and can be read from the store once it has ended."""
    frozen = request.payload.frozen
    return frozen.id not in pool.copies and frozen.save in pool.requests


def _may_start(pool: Pool, request: Request) -> bool:
    return request.payload is not None and not request.retry_at and _has_sampler(pool, request)


def _has_sampler(pool: Pool, request: Request) -> bool:
    name = sampler_of(request)
    return name is None or is_usable(pool, pool.copies.get(name))


def _likely_tokens(request: Request) -> int:
    asked = request.payload.request
    return int(len(asked.prompt) + asked.num_samples * min(asked.max_tokens or LIKELY_TOKENS, LIKELY_TOKENS))
