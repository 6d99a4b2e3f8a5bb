"""Where each of an adapter's local factors lies in one flat buffer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.adapting import part_columns
from pissa_serve.actors.models.geometry import Shard, Site
from pissa_serve.clients.schemas.lora import LoraSettings

ALIGNMENT = 1024
"""Each region is a multiple of this long."""


@dataclass(frozen=True, slots=True)
class Slot:
    """The targeted projections of one site."""

    shards: Sequence[Shard]
    columns: Sequence[tuple[slice, slice]]
    rank: int
    a_offset: int
    b_offset: int

    def views(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """A [parts, r, in], and Bᵀ [r, the parts' outputs side by side]."""
        inputs, outputs = len(self.shards[0].inputs), self.columns[-1][1].stop
        a = flat.as_strided((len(self.shards), self.rank, inputs), (self.rank * inputs, inputs, 1), self.a_offset)
        return a, flat.as_strided((self.rank, outputs), (outputs, 1), self.b_offset)


@dataclass(frozen=True)
class Region:
    """Factors that are spread over the ranks in the same way."""

    elements: slice
    experts: bool
    replicated: bool
    """Whether each tensor-parallel rank holds the whole factor, and so computes only a part of its gradient."""


class FlatLayout:
    """With one buffer, a swap is one copy, a step one fused call and a gradient reduction a few collectives."""

    def __init__(
        self, sites: Iterable[Site], projections: Iterable[Projection], settings: LoraSettings, widen: int = 1
    ) -> None:
        """`widen` multiplies every rank."""
        names = {projection.name for projection in projections}
        targeted = {site: found for site in sites if (found := [s for s in site.shards if s.projection.name in names])}
        ranks = {site: widen * shards[0].projection.rank_under(settings) for site, shards in targeted.items()}
        offsets: dict[tuple[Site, str], int] = {}
        self.regions: list[Region] = []
        self.size = 0
        for experts, replicated in ((False, True), (False, False), (True, True), (True, False)):
            start = self.size
            for site, shards in targeted.items():
                if site.is_expert == experts:
                    factor = "b" if site.splits_inputs == replicated else "a"
                    offsets[site, factor] = self.size
                    self.size += ranks[site] * sum(len(s.inputs if factor == "a" else s.outputs) for s in shards)
            self.size += -self.size % ALIGNMENT
            if self.size > start:
                self.regions.append(Region(slice(start, self.size), experts, replicated))
        self.slots = {
            site: Slot(shards, part_columns(shards), ranks[site], offsets[site, "a"], offsets[site, "b"])
            for site, shards in targeted.items()
        }

    def factors(self, flat: Tensor) -> Iterator[tuple[Site, Shard, Tensor, Tensor]]:
        """Each projection's local A [r, in] and B [out, r], as views."""
        for site, slot in self.slots.items():
            a, b = slot.views(flat)
            for part, (shard, (_, columns)) in enumerate(zip(slot.shards, slot.columns, strict=True)):
                yield site, shard, a[part], b[:, columns].T
