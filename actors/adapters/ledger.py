"""Which tier holds each adapter, and how full the tiers are. No torch."""

from collections import Counter, OrderedDict
from collections.abc import Collection

from pissa_serve.clients.errors import NotFoundError
from pissa_serve.clients.schemas.pools import Tier

CACHE = ""
"""The name under which a cache takes its place among the adapters in host memory."""


class Ledger:
    """The same on all ranks."""

    def __init__(self, device_bytes: int, host_bytes: int) -> None:
        self.budgets: dict[Tier, int] = {"device": device_bytes, "host": host_bytes}
        self.held: dict[Tier, OrderedDict[str, int]] = {t: OrderedDict() for t in ("device", "host", "storage")}
        """The bytes of what each tier holds, the least recently used first."""
        self.used: Counter[Tier] = Counter()
        self.moves: Counter[tuple[Tier, Tier]] = Counter()
        self.moved_bytes: Counter[tuple[Tier, Tier]] = Counter()
        self.moved: dict[str, Tier] = {}
        """Where adapters have arrived, until the caller takes it out."""

    def tiers(self) -> dict[str, Tier]:
        return {name: tier for tier, held in self.held.items() for name in held if name != CACHE}

    def tier_of(self, name: str) -> Tier:
        for tier, held in self.held.items():
            if name in held:
                return tier
        raise NotFoundError(f"There is no adapter {name}.")

    def free(self, tier: Tier) -> int:
        return self.budgets[tier] - self.used[tier]

    def could_hold(self, tier: Tier, size: int, keep: Collection[str]) -> bool:
        """Whether so many bytes would fit if all but these left."""
        return size + sum(self.held[tier].get(name, 0) for name in set(keep)) <= self.budgets[tier]

    def touch(self, name: str) -> None:
        self.held[self.tier_of(name)].move_to_end(name)

    def enter(self, name: str, tier: Tier, size: int) -> None:
        self.held[tier][name] = size
        self.used[tier] += size
        if name != CACHE:
            self.moved[name] = tier

    def leave(self, name: str) -> None:
        tier = self.tier_of(name)
        self.used[tier] -= self.held[tier].pop(name)
        self.moved.pop(name, None)

    def move(self, name: str, target: Tier, size: int, copied_bytes: int) -> None:
        route = self.tier_of(name), target
        self.leave(name)
        self.enter(name, target, size)
        self.moves[route] += 1
        self.moved_bytes[route] += copied_bytes
