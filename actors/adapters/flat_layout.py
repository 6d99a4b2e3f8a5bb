"""Where each of an adapter's local factors lies in one flat buffer."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.kernels.factors import A, B, site_places
from pissa_serve.actors.models.geometry import Shard, Site
from pissa_serve.clients.schemas.lora import LoraSettings

ALIGNMENT = 1024
"""Each region is a multiple of this long."""
FACTOR_ALIGNMENT = 8
"""Each factor begins at a multiple of this, so that a GPU can read it 16 bytes at a time."""


@dataclass(frozen=True, slots=True)
class Slot:
    """The factors of one shard. An expert that is not targeted beside one that is has factors that stay zero."""

    site: Site
    shard: Shard
    rank: int
    offsets: tuple[int, int]
    """Of A and B."""
    shares: bool
    """Whether its experts have one factor between them. See `is_replicated`."""

    def view(self, flat: Tensor, factor: int, origin: int = 0) -> Tensor:
        """A [experts, r, in] or Bᵀ [experts, r, out], where `flat` holds the layout's elements from `origin` on."""
        shape = _shape(self.site, self.shard, self.rank, factor, self.shares)
        start = self.offsets[factor] - origin
        return flat[start : start + shape.numel()].view(shape).expand(self.site.experts, -1, -1)


@dataclass(frozen=True)
class Region:
    """Factors that are spread over the ranks in the same way: first the As, then the Bs."""

    elements: slice
    first_b: int
    experts: bool
    replicated: bool
    """Whether each tensor-parallel rank holds the whole factor, and so computes only a part of its gradient."""
    shared: bool
    """Whether the same goes for each expert-parallel rank, because all experts share these factors."""


@dataclass(frozen=True)
class Section:
    """The dense factors, or those of routed experts. Their products may differ in dtype."""

    elements: slice
    experts: bool
    places: Tensor
    """Where its factors lie within it, as `FactorTable` takes them."""
    shares: bool


class FlatLayout:
    """With one buffer, a swap or a save is one copy, a step one fused call and a gradient reduction a few collectives.

    The ranks of a tensor-parallel group have the same offsets.
    """

    def __init__(self, sites: Collection[Site], projections: Iterable[Projection], settings: LoraSettings) -> None:
        self._names = {projection.name for projection in projections}
        targeted = [
            (site, shard, shard.projections[0].rank_under(settings))
            for site in sites
            for shard in site.shards
            if any(projection.name in self._names for projection in shard.projections)
        ]
        self._sharing = settings.expert_sharing == "outer"
        offsets: dict[tuple[Shard, int], int] = {}
        self.regions: list[Region] = []
        self.size = 0
        for experts, replicated in itertools.product((False, True), (True, False)):
            starts, shared = [], self._sharing and experts and replicated
            for factor in (A, B):
                starts.append(self.size)
                for site, shard, rank in targeted:
                    if site.is_expert != experts or is_replicated(site, factor) != replicated:
                        continue
                    if (shard, factor) not in offsets:
                        for holder in site.shards if shared else [shard]:
                            offsets[holder, factor] = self.size
                        self.size += _shape(site, shard, rank, factor, shared).numel()
                        self.size += -self.size % FACTOR_ALIGNMENT
            self.size += -self.size % ALIGNMENT
            if self.size > starts[A]:
                self.regions.append(Region(slice(starts[A], self.size), starts[B], experts, replicated, shared))
        self.slots = {
            shard: Slot(site, shard, rank, (offsets[shard, A], offsets[shard, B]), self._sharing and site.is_expert)
            for site, shard, rank in targeted
        }
        self.sections = [
            self._section(sites, list(regions)) for _, regions in itertools.groupby(self.regions, lambda r: r.experts)
        ]

    def targets(self, slot: Slot) -> Iterator[tuple[int, Projection]]:
        """The slot's targeted projections, each with its position among the experts."""
        return ((index, p) for index, p in enumerate(slot.shard.projections) if p.name in self._names)

    def factors(self, flat: Tensor) -> Iterator[tuple[Projection, Shard, Tensor, Tensor]]:
        """Each targeted projection's local A [r, in] and B [out, r], as views."""
        for shard, slot in self.slots.items():
            a, b = slot.view(flat, A), slot.view(flat, B)[:, :, : len(shard.outputs)].mT
            for index, projection in self.targets(slot):
                yield projection, shard, a[index], b[index]

    def _section(self, sites: Iterable[Site], regions: list[Region]) -> Section:
        start, experts, places = regions[0].elements.start, regions[0].experts, []
        shares = self._sharing and experts
        for site in sites:
            slots = [self.slots.get(shard) if site.is_expert == experts else None for shard in site.shards]
            a, b = ([slot.offsets[factor] - start if slot else 0 for slot in slots] for factor in (A, B))
            ranks = [slot.rank if slot else 0 for slot in slots]
            places.append(site_places(a, b, ranks))
            if shares:  # the first part's place has the one A of the site, whichever parts are targeted
                places[-1][A, 0] = torch.tensor([max(a), max(ranks)])
        return Section(slice(start, regions[-1].elements.stop), experts, torch.stack(places), shares)


def is_replicated(site: Site, factor: int) -> bool:
    """Whether tensor parallelism leaves the factor whole. In experts, that is the one on the hidden side."""
    return site.splits_inputs == (factor == B)


def _shape(site: Site, shard: Shard, rank: int, factor: int, shares: bool) -> torch.Size:
    experts = 1 if shares and is_replicated(site, factor) else site.experts
    return torch.Size((experts, rank, len(shard.inputs) if factor == A else shard.width))
