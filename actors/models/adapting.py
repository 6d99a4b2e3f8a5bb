"""Apply the adapters of a pass at the base's sites."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.kernels.factors import A, B, FactorTable, site_places
from pissa_serve.actors.kernels.low_rank import FactorPairs, LowRank, add_low_rank
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt
from pissa_serve.actors.models.geometry import Site


@dataclass(frozen=True)
class Operands:
    """An adapter's dense factors, or its experts', ready to multiply."""

    experts: bool
    terms: Tensor
    """[terms, elements], in the dtype of its products. See `LowRank`."""
    places: Tensor
    """See `FactorTable`."""
    scale: float
    gradient: Tensor | None = None
    """[1, elements], laid out like a term. A backward pass adds to it."""
    shares: bool = False
    """Whether a site's experts have one factor between them: the one on the hidden side."""


def adapt_with(owners: Sequence[Sequence[Operands]], reused: bool = False) -> Adapt | None:
    """An owner without operands is the bare base. `reused` says that many passes follow with nothing changed."""
    alike: dict[tuple[bool, bool, torch.dtype], list[Operands | None]] = defaultdict(lambda: [None] * len(owners))
    for owner, sections in enumerate(owners):
        for operands in sections:
            alike[operands.experts, operands.shares, operands.terms.dtype][owner] = operands
    banks = [_Bank(members, reused) for members in alike.values()]

    def adapt(site: Site, x: Tensor, y: Tensor, groups: RowGroups) -> Tensor:
        for bank in banks:
            if product := bank.product(site):
                y = add_low_rank(x, y, product, groups)
        return y

    return adapt if banks else None


class _Bank:
    """The owners whose products one launch can compute, because they have the same dtype and share alike."""

    def __init__(self, owners: Sequence[Operands | None], reused: bool) -> None:
        places = [owner.places if owner else None for owner in owners]
        self._operands = FactorTable([owner.terms if owner else None for owner in owners], places, reused)
        gradients = [owner.gradient if owner else None for owner in owners]
        self._gradients = FactorTable(gradients, places) if any(each is not None for each in gradients) else None
        scales = [owner.scale if owner else 1.0 for owner in owners]
        device = next(owner.terms.device for owner in owners if owner)
        self._scales = None if set(scales) == {1} else torch.tensor(scales).to(device)
        self._shares = any(owner.shares for owner in owners if owner)
        self._products: dict[int, LowRank] = {}

    def product(self, site: Site) -> LowRank | None:
        """None where no owner targets the site."""
        if site.number not in self._products and self._operands.ranks[site.number]:
            gradients = _factor_pairs(self._gradients, site.number, site, self._shares) if self._gradients else None
            operands = _factor_pairs(self._operands, site.number, site, self._shares)
            self._products[site.number] = LowRank(operands, gradients, self._scales)
        return self._products.get(site.number)


def _factor_pairs(table: FactorTable, entry: int, site: Site, shares: bool = False) -> FactorPairs:
    shared_a, shared_b = shares and not site.splits_inputs, shares and site.splits_inputs
    parts_of_a = range(1 if shared_a else len(site.shards))
    a = table.factors(entry, A, parts_of_a, site.experts, len(site.shards[0].inputs), shared_a)
    b = [
        table.factors(entry, B, range(part, part + 1), site.experts, shard.width, shared_b)
        for part, shard in enumerate(site.shards)
    ]
    return FactorPairs(a, b)


@dataclass(frozen=True)
class WholeFactors:
    """One adapter given as whole matrices (A, B), which are fetched and cut when a forward pass reaches their site."""

    factors: Callable[[Projection], tuple[Tensor, Tensor] | None]
    scale: float

    def __call__(self, site: Site, x: Tensor, y: Tensor, groups: RowGroups) -> Tensor:
        found = [[self.factors(projection) for projection in shard.projections] for shard in site.shards]
        if not (rank := max((len(pair[0]) for pairs in found for pair in pairs if pair), default=0)):
            return y
        # fp32, as PEFT computes whatever dtype the factors were stored in.
        a = torch.zeros(len(site.shards), site.experts, rank, len(site.shards[0].inputs))
        b = [torch.zeros(site.experts, rank, shard.width) for shard in site.shards]
        for part, shard in enumerate(site.shards):
            for expert, pair in enumerate(found[part]):
                if pair:
                    own_a, own_b = shard.cut(*pair)
                    a[part, expert, : len(own_a)], b[part][expert, : len(own_a), : len(own_b)] = own_a, own_b.T
        pieces = [piece.flatten() for piece in (*a, *b)]
        offsets = [sum(map(len, pieces[:index])) for index in range(len(pieces))]
        places = site_places(offsets[: len(b)], offsets[len(b) :], [rank] * len(b))
        table = FactorTable([torch.cat(pieces)[None].to(x.device)], [places[None]])
        scales = torch.tensor([self.scale]).to(x.device)
        return add_low_rank(x, y, LowRank(_factor_pairs(table, 0, site), None, scales), groups)
