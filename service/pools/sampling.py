"""Sampling requests: admitted as the key-value cache has room, and advanced a few tokens at each turn."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from pissa_serve.actors.adapters.spec import AdapterSpec, FromCheckpoint
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.sampling import SampleRequest, SampleResult
from pissa_serve.service.pools import meters
from pissa_serve.service.pools.lanes import Ticket
from pissa_serve.service.pools.ranks import Ranks
from pissa_serve.service.records.journal import Journal, Outcome
from pissa_serve.service.records.payloads import Frozen

STEPS = 4
"""Tokens for each sample at one turn."""
LIKELY_TOKENS = 256
"""How long a sample is taken to get, unless its limit is lower."""
MAX_UNUSED_SAMPLERS = 32
UNUSED_SECONDS = 120


class Samplers:
    """Frozen adapters on the ranks, by checkpoint. Each can be read again, so any may be dropped."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._used: dict[str, float] = {}

    def freeze(self, adapter: str, checkpoint_id: str) -> None:
        """Spares reading back a checkpoint that is about to be sampled from."""
        with suppress(PissaError):
            self._ranks.call("freeze", adapter, checkpoint_id)
            self._used[checkpoint_id] = time.monotonic()

    def need(self, frozen: Frozen) -> None:
        if frozen.id not in self._used:
            index = read_index(open_store(frozen.location))
            spec = AdapterSpec(index.settings, index.init, dtype=frozen.dtype, expert_dtype=frozen.expert_dtype)
            self._ranks.call("create", frozen.id, spec, FromCheckpoint(frozen.location, False), True, slow=True)
        self._used[frozen.id] = time.monotonic()

    def drop(self, checkpoint_id: str) -> None:
        if self._used.pop(checkpoint_id, None) is not None:
            self._ranks.call("delete", checkpoint_id)

    def tidy(self, in_use: set[str]) -> None:
        unused = sorted(self._used.keys() - in_use, key=self._used.__getitem__, reverse=True)
        for place, checkpoint_id in enumerate(unused):
            if place >= MAX_UNUSED_SAMPLERS or time.monotonic() - self._used[checkpoint_id] > UNUSED_SECONDS:
                self.drop(checkpoint_id)


class Sampling:
    """The ranks pause samples when their cache is full. Admitting no more than is likely to fit makes that rare."""

    def __init__(self, ranks: Ranks, journal: Journal, samplers: Samplers, pass_tokens: int) -> None:
        self._ranks, self._journal, self._samplers, self._pass_tokens = ranks, journal, samplers, pass_tokens
        self._waiting: dict[str, deque[Ticket]] = {}
        self._running: dict[str, Ticket] = {}

    def add(self, ticket: Ticket) -> None:
        self._waiting.setdefault(ticket.tenant, deque()).append(ticket)

    @property
    def tenants(self) -> list[str]:
        return list(dict.fromkeys([*self._waiting, *(ticket.tenant for ticket in self._running.values())]))

    def tidy(self) -> None:
        self._samplers.tidy({ticket.work.frozen.id for ticket in self._running.values() if ticket.work.frozen})

    def turn(self, lead: Callable[[str], int]) -> Counter[str]:
        """Gives the tokens that each tenant was served."""
        served: Counter[str] = Counter()
        new, ended = [], []
        for ticket in self._admitted(lead, served):
            self._ranks.suspects, frozen = [ticket], ticket.work.frozen
            try:
                if frozen:
                    self._samplers.need(frozen)
            except PissaError as error:
                ended.append(Outcome(ticket, error))
            else:
                self._running[ticket.id] = ticket
                new.append(SampleWork(ticket.id, frozen and frozen.id, ticket.work.request, ticket.work.seed))
        self._ranks.suspects = list(self._running.values())
        for ticket in self._running.values():
            served[ticket.tenant] += STEPS * ticket.work.request.num_samples
        results = self._ranks.call("sample", new, STEPS)
        self._journal.finish(ended + [_outcome(self._running.pop(each), result) for each, result in results.items()])
        return served

    def _admitted(self, lead: Callable[[str], int], served: Counter[str]) -> Iterator[Ticket]:
        """The tenant that holds the least cache goes first, and while it does not fit, nobody passes it.

        One that holds none always gets in: the ranks can pause another's samples for it.
        """
        room = self._ranks.budgets.cache_tokens * self._ranks.settings.layout.dp
        while self._waiting and served.total() < self._pass_tokens:
            held: Counter[str] = Counter()
            for running in self._running.values():
                held[running.tenant] += _likely_tokens(running.work.request)
            tenant = min(self._waiting, key=lambda tenant: (held[tenant], lead(tenant)))
            ticket = self._waiting[tenant][0]
            suspected = ticket.crashes or any(running.crashes for running in self._running.values())
            if self._running and suspected:
                return
            ticket.work = ticket.work or self._journal.payload(ticket)
            if held[tenant] and held.total() + _likely_tokens(ticket.work.request) > room:
                return
            queue = self._waiting.pop(tenant)
            queue.popleft()
            if queue:
                self._waiting[tenant] = queue
            served[tenant] += len(ticket.work.request.prompt)
            meters.queue_wait.observe(time.monotonic() - ticket.arrived)
            yield ticket


def _likely_tokens(request: SampleRequest) -> int:
    return len(request.prompt) + request.num_samples * min(request.max_tokens or LIKELY_TOKENS, LIKELY_TOKENS)


def _outcome(ticket: Ticket, result: SampleResult | PissaError) -> Outcome:
    if isinstance(result, PissaError):
        return Outcome(ticket, result)
    sampled = sum(len(sample.tokens) for sample in result.samples)
    return Outcome(ticket, result, used={"prompt_tokens": len(ticket.work.request.prompt), "sampled_tokens": sampled})
