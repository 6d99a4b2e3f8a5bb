"""What ended requests leave in a replica's cache, for prompts that begin alike. No torch."""

import bisect
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from pissa_serve.actors.kernels.pages import slots_of

_TOKENS = attrgetter("tokens")


class Owner(NamedTuple):
    """Tenants share nothing, not even of the base: a quick answer would tell one what another has asked."""

    tenant: str
    sampler: str | None


@dataclass(eq=False)
class Prefix:
    """A prompt and perhaps one of its samples, each in the blocks that it had while it ran."""

    owner: Owner
    tokens: "array[int]"
    prompt_tokens: int
    prompt_blocks: Sequence[int]
    sample_blocks: Sequence[int]

    @property
    def blocks(self) -> list[int]:
        return [*self.prompt_blocks, *self.sample_blocks]

    def slots(self, count: int) -> list[int]:
        """Of its first tokens."""
        of_prompt = min(count, self.prompt_tokens)
        return slots_of(self.prompt_blocks, of_prompt) + slots_of(self.sample_blocks, count - of_prompt)


class Prefixes:
    """The methods that drop prefixes give their blocks."""

    def __init__(self, most_blocks: int) -> None:
        self._most_blocks, self.blocks = most_blocks, 0
        self._by_use: dict[Prefix, None] = {}
        """The one used longest ago comes first."""
        self._sorted: dict[Owner, list[Prefix]] = {}
        """By their tokens, so that the one which shares most with a prompt is its neighbour."""

    def closest(self, owner: Owner, prompt: Sequence[int]) -> tuple[Prefix | None, int]:
        """The one that shares most of the prompt's beginning, and how many tokens that is. It counts as used."""
        kept, tokens = self._sorted.get(owner, []), array("i", prompt)
        place = bisect.bisect(kept, tokens, key=_TOKENS)
        neighbours = [(prefix, _shared(prefix.tokens, tokens)) for prefix in kept[max(0, place - 1) : place + 1]]
        prefix, count = max(neighbours, key=lambda pair: pair[1], default=(None, 0))
        if prefix is not None:
            self._by_use[prefix] = self._by_use.pop(prefix)
        return prefix, count

    def keep(self, new: Prefix) -> list[int]:
        """Of two of which one begins with the other, as a conversation's turns do, only the longer stays."""
        old, count = self.closest(new.owner, new.tokens)
        if count == len(new.tokens) or len(new.blocks) > self._most_blocks:
            return new.blocks
        freed = self._drop(old) if old and count == len(old.tokens) else []
        bisect.insort(self._sorted.setdefault(new.owner, []), new, key=_TOKENS)
        self._by_use[new] = None
        self.blocks += len(new.blocks)
        while self.blocks > self._most_blocks:
            freed += self.drop_oldest()
        return freed

    def drop_oldest(self) -> list[int]:
        return self._drop(next(iter(self._by_use)))

    def drop_sampler(self, sampler: str) -> list[int]:
        own = [prefix for owner, kept in self._sorted.items() if owner.sampler == sampler for prefix in kept]
        return [block for prefix in own for block in self._drop(prefix)]

    def _drop(self, prefix: Prefix) -> list[int]:
        self._sorted[prefix.owner].remove(prefix)
        if not self._sorted[prefix.owner]:
            del self._sorted[prefix.owner]
        del self._by_use[prefix]
        self.blocks -= len(prefix.blocks)
        return prefix.blocks


def _shared(first: "array[int]", second: "array[int]") -> int:
    counts = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(counts, False, key=lambda count: first[:count] != second[:count])
