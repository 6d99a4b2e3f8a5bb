"""Which part of each projection a rank holds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pissa_serve.actors.formats.projection import HEAD, Projection
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.description.feed_forward import Experts
from pissa_serve.actors.models.description.linear import Linear
from pissa_serve.actors.models.layouts import Place, share

if TYPE_CHECKING:
    from torch import Tensor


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
    """This rank's sites, each under the path of its first projection within the decoder, less any expert's number."""
    decoder, projections = architecture.decoder, {p.name: p for p in architecture.projections}
    sites: dict[str, Site] = {}

    def add(path: str, linear: Linear, modules: list[str]) -> None:
        parts = [[projections[f"{decoder.path}.{module}.{target}"] for module in modules] for target in linear.outputs]
        sites[f"{path}.{linear.name}"] = _site(len(sites), parts, linear.splits_inputs, place)

    for number in place.layers(architecture.num_layers):
        layer = decoder.layers[number]
        for name, block in layer.dense_blocks():
            path = f"layers.{number}.{name}"
            for linear in block.linears(decoder.hidden_size):
                add(path, linear, [path])
        if isinstance(experts := layer.feed_forward, Experts):
            path = f"layers.{number}.{experts.name}.experts"
            for linear in experts.expert_linears(decoder.hidden_size):
                add(path, linear, [f"{path}.{expert}" for expert in place.experts(experts.count)])
    if place.last_stage:
        sites[HEAD] = _site(len(sites), [[projections[HEAD]]], False, place)
    return sites


def _site(number: int, parts: list[list[Projection]], splits_inputs: bool, place: Place) -> Site:
    first = parts[0][0]
    pieces, own = (place.layout.tp, place.tp) if first.expert is None else (place.layout.etp, place.etp)
    if splits_inputs:
        outputs, inputs = range(first.out_features), share(first.in_features, pieces, own)
        return Site(number, (Shard(tuple(parts[0]), outputs, inputs, len(outputs)),), True)
    shards = []
    for projections in parts:
        features = projections[0].out_features
        width = len(share(features, pieces, 0))
        shards.append(Shard(tuple(projections), share(features, pieces, own), range(first.in_features), width))
    return Site(number, tuple(shards), False)
