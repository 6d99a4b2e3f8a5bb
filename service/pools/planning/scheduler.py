"""Decides whose work goes into the next pass."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

LEAST_CHARGE = 64
"""A pass over the base costs about as much as this many tokens, however few it carries."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class Candidate(Generic[Item]):
    item: Item
    tenant: str
    kind: str
    """Only work of one kind shares a pass."""
    load: int
    """The room that it takes, in tokens."""
    alone: bool = False


class Scheduler:
    """The tenant that has been served the fewest tokens leads each pass, and others fill what room it leaves.

    Idle time earns no credit, and a lead is forgiven beyond two full passes. So a tenant with work waiting is passed
    over for a bounded time, whatever it or the others did before. A tenant's tokens count divided by its weight.
    """

    def __init__(self, pass_tokens: int) -> None:
        self.pass_tokens = pass_tokens
        self.weights: Mapping[str, float] = {}
        self._leads: dict[str, float] = {}
        """Tokens served beyond those of the waiting tenant that has had the fewest."""

    def weight(self, tenant: str) -> float:
        return self.weights.get(tenant, 1)

    def lead(self, tenant: str) -> float:
        return self._leads.get(tenant, 0)

    def choose(self, candidates: Iterable[Candidate[Item]]) -> list[Candidate[Item]]:
        """The next pass. Each tenant's candidates are considered in the order given; the first may exceed the room."""
        queues: dict[str, deque[Candidate[Item]]] = defaultdict(deque)
        for candidate in candidates:
            queues[candidate.tenant].append(candidate)
        turns = [(self.lead(tenant), order, tenant) for order, tenant in enumerate(queues)]
        heapq.heapify(turns)
        chosen: list[Candidate[Item]] = []
        room = self.pass_tokens
        while turns and room > 0 and not (chosen and chosen[0].alone):
            lead, order, tenant = heapq.heappop(turns)
            candidate = queues[tenant].popleft()
            if not chosen or (candidate.kind == chosen[0].kind and candidate.load <= room and not candidate.alone):
                chosen.append(candidate)
                room, lead = room - candidate.load, lead + candidate.load / self.weight(tenant)
            if queues[tenant]:
                heapq.heappush(turns, (lead, order, tenant))
        return chosen

    def charge(self, leader: str, tokens: Mapping[str, int], waiting: Iterable[str], passes: int = 1) -> None:
        """Count what each tenant was served. The leader pays at least the least charge, whoever rode along."""
        least = min(map(self.lead, waiting))
        self._leads = {tenant: lead - least for tenant, lead in self._leads.items() if lead > least}
        for tenant in {leader, *tokens}:
            cost = max(tokens.get(tenant, 0), passes * LEAST_CHARGE * (tenant == leader)) / self.weight(tenant)
            self._leads[tenant] = min(self.lead(tenant) + cost, max(cost, 2 * self.pass_tokens))
