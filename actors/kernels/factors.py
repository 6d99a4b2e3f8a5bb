"""Where several owners' thin matrices lie, so that one kernel can multiply by all of them where they are."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

A, B = 0, 1
"""The two factors. Both are kept as [experts, rank, width], so B is transposed."""
MAX_PARTS = 4
"""The most projections that share one product, as in a gated delta net."""


class FactorTable:
    """All factors of a pass's owners. It is built and sent to the device once, and then only sliced.

    An owner's buffer is [terms, elements], and its places [sites, A or B, MAX_PARTS, 2] give each factor's offset
    within a term and its rank, which is zero where it has none. `reused` says that many passes follow.
    """

    def __init__(self, buffers: Sequence[Tensor | None], places: Sequence[Tensor | None], reused: bool = False) -> None:
        held = [buffer for buffer in buffers if buffer is not None]
        nowhere = torch.zeros_like(next(each for each in places if each is not None))
        self.buffers, self.dtype, self.reused = buffers, held[0].dtype, reused
        self.terms = max(map(len, held))

        described = [(0, 0, 0) if b is None else (len(b), b.stride(0), b.data_ptr()) for b in buffers]
        terms, term_stride, base = torch.tensor(described).T[:, :, None, None]  # each [owners, 1, 1]
        term = torch.arange(self.terms)
        # From here on [sites, A or B, owners, parts, terms].
        offset, rank = torch.stack([nowhere if each is None else each for each in places], 2)[..., None].unbind(-2)
        offset, rank = offset + term * term_stride, rank * (term < terms)
        address = base + offset * self.dtype.itemsize
        self._places = torch.stack((offset, rank), -1).flatten(3, 4)
        self.addresses = torch.stack((address, rank), -1).flatten(3, 4).to(held[0].device)
        """On the device, [sites, A or B, owners, parts × terms, 2]: each segment's address and its own rank."""
        self.aligned = not (address % 16).any()
        self.ranks: list[int] = rank.flatten(1).amax(1).tolist()
        """The highest at each site."""

    @functools.cached_property
    def places(self) -> list[list[list[list[list[int]]]]]:
        """For CPUs: `addresses` as lists, with offsets into the buffers for addresses."""
        return self._places.tolist()

    def factors(
        self, site: int, factor: int, parts: range, experts: int, width: int, shared: bool = False
    ) -> "Factors":
        segments = range(parts.start * self.terms, parts.stop * self.terms)
        return Factors(self, site, factor, segments, experts, self.ranks[site], width, shared)


@dataclass(eq=False)
class Factors:
    """For each owner and expert a matrix [segments × rank, width], whose segments lie apart in the owner's buffer.

    The segments are each part's terms, part by part. Where an owner's has a lower rank, or is absent, the remaining
    rows count as zero.
    """

    table: FactorTable
    site: int
    factor: int
    segments: range
    experts: int
    rank: int
    width: int
    shared: bool = False
    """Whether an owner has one matrix for all its experts."""
    stacked: tuple[list[int], Tensor] | None = None
    """A CPU's copy for these owners, if the table is reused."""

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype

    @functools.cached_property
    def addresses(self) -> Tensor:
        """[owners, segments, 2]"""
        return self.table.addresses[self.site, self.factor, :, self.segments.start : self.segments.stop]


def site_places(a_offsets: Sequence[int], b_offsets: Sequence[int], ranks: Sequence[int]) -> Tensor:
    """One site's entry in an owner's places, from a value for each of its parts."""
    places = torch.tensor([list(zip(offsets, ranks, strict=True)) for offsets in (a_offsets, b_offsets)])
    return F.pad(places, (0, 0, 0, MAX_PARTS - len(ranks)))
