"""Which part of each projection a rank holds."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.layouts import Place, share

if TYPE_CHECKING:
    from torch import Tensor

_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_SPLIT_BY_INPUTS = ("o_proj", "down_proj")


@dataclass(frozen=True, slots=True)
class Shard:
    """A rank's rows and columns of one projection."""

    projection: Projection
    outputs: range
    inputs: range
    first_column: int
    """Where its outputs begin within those of its site."""

    def cut(self, a: "Tensor", b: "Tensor") -> tuple["Tensor", "Tensor"]:
        """This rank's parts of an adapter's whole factors A [r, in] and B [out, r]."""
        return a[:, self.inputs.start : self.inputs.stop], b[self.outputs.start : self.outputs.stop]


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """One matrix product on a rank: projections of the same input, with their outputs side by side."""

    shards: tuple[Shard, ...]
    splits_inputs: bool
    """Whether tensor parallelism divides the inputs (a row-parallel layer) or else the outputs."""

    @property
    def is_expert(self) -> bool:
        return self.shards[0].projection.expert is not None


def local_sites(architecture: Architecture, place: Place) -> dict[str, Site]:
    """This rank's sites, each under the name of its first projection."""
    layers, experts = place.layers(architecture.num_layers), place.experts(architecture.num_experts)
    held = (
        p
        for p in architecture.projections
        if (place.last_stage if p.layer is None else p.layer in layers) and (p.expert is None or p.expert in experts)
    )
    return {name: _site(list(fused), place) for name, fused in itertools.groupby(held, _site_name)}


def _site_name(projection: Projection) -> str:
    return projection.name.removesuffix(projection.target) + _FUSED_WITH.get(projection.target, projection.target)


def _site(projections: list[Projection], place: Place) -> Site:
    first = projections[0]
    piece = (place.layout.tp, place.tp) if first.expert is None else (place.layout.etp, place.etp)
    if first.target in _SPLIT_BY_INPUTS:
        return Site((Shard(first, range(first.out_features), share(first.in_features, *piece), 0),), True)
    shards, column = [], 0
    for projection in projections:
        shards.append(Shard(projection, share(projection.out_features, *piece), range(projection.in_features), column))
        column += len(shards[-1].outputs)
    return Site(tuple(shards), False)
