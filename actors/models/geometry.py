"""Which part of each projection a rank holds."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.layouts import Place, share

if TYPE_CHECKING:
    from torch import Tensor

_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_SPLIT_BY_INPUTS = ("o_proj", "down_proj")


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """A rank's rows and columns of one projection, or of the same projection in each of its routed experts."""

    projections: tuple[Projection, ...]
    outputs: range
    inputs: range
    width: int
    """Its columns in its site's output. They are as many on all ranks, so the last ones may have unused columns."""

    def cut(self, a: "Tensor", b: "Tensor") -> tuple["Tensor", "Tensor"]:
        """This rank's parts of an adapter's whole factors A [r, in] and B [out, r]."""
        return a[:, self.inputs.start : self.inputs.stop], b[self.outputs.start : self.outputs.stop]


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """One matrix product on a rank: projections of the same input, with their outputs side by side.

    A layer's routed experts have two sites between them, however many they are.
    """

    number: int
    """Its position among the rank's sites."""
    shards: tuple[Shard, ...]
    splits_inputs: bool
    """Whether tensor parallelism divides the inputs (a row-parallel layer) or else the outputs."""

    @property
    def is_expert(self) -> bool:
        return self.shards[0].projections[0].expert is not None

    @property
    def experts(self) -> int:
        """A dense site counts as one."""
        return len(self.shards[0].projections)


def local_sites(architecture: Architecture, place: Place) -> dict[str, Site]:
    """This rank's sites, each under the name of its first projection, less any expert's number."""
    layers, experts = place.layers(architecture.num_layers), place.experts(architecture.num_experts)
    held: dict[str, dict[str, list[Projection]]] = defaultdict(lambda: defaultdict(list))
    for p in architecture.projections:
        in_stage = place.last_stage if p.layer is None else p.layer in layers
        if in_stage and (p.expert is None or p.expert in experts):
            held[_site_name(p)][p.target].append(p)
    return {name: _site(number, list(parts.values()), place) for number, (name, parts) in enumerate(held.items())}


def _site_name(projection: Projection) -> str:
    module = projection.name.removesuffix(projection.target)
    if projection.expert is not None:
        module = module.removesuffix(f"{projection.expert}.")
    return module + _FUSED_WITH.get(projection.target, projection.target)


def _site(number: int, parts: list[list[Projection]], place: Place) -> Site:
    first = parts[0][0]
    pieces, own = (place.layout.tp, place.tp) if first.expert is None else (place.layout.etp, place.etp)
    if first.target in _SPLIT_BY_INPUTS:
        outputs, inputs = range(first.out_features), share(first.in_features, pieces, own)
        return Site(number, (Shard(tuple(parts[0]), outputs, inputs, len(outputs)),), True)
    shards = []
    for projections in parts:
        features = projections[0].out_features
        width = len(share(features, pieces, 0))
        shards.append(Shard(tuple(projections), share(features, pieces, own), range(first.in_features), width))
    return Site(number, tuple(shards), False)
