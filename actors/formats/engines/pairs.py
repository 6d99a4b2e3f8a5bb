"""Tensors made from factors: cut, reordered, padded with zeros, or stacked over a layer's experts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn.functional import pad

from pissa_serve.actors.formats.checkpoint import Factors
from pissa_serve.actors.formats.documents import encode_object
from pissa_serve.actors.formats.engines.lora import Lora
from pissa_serve.actors.formats.peft_format import FactorSource
from pissa_serve.actors.formats.peft_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_config, factor_key
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, TensorSpec, encode_file
from pissa_serve.actors.formats.tensor_reader import cast_checked, tensor_bytes
from pissa_serve.actors.storage.store import Bytes, ObjectStore
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import FileRecord

Side = Literal["A", "B"]


@dataclass(frozen=True, slots=True)
class Pair:
    """One A and one B. Those of routed experts have the experts as their first axis."""

    keys: tuple[str, str]
    projections: Sequence[Projection]
    """One, or the same one of each expert in a layer."""
    rank: int
    outputs: Sequence[int] | None = None
    """The rows of B to write, in order. Default: all."""
    inputs: Sequence[int] | None = None
    """The order of A's columns."""
    shared: Side | None = None
    """The factor that all experts have in common. It is written once."""

    def holders(self, side: Side) -> Sequence[Projection]:
        return self.projections[:1] if side == self.shared else self.projections

    def shape(self, side: Side) -> tuple[int, ...]:
        first = self.projections[0]
        rows = first.out_features if self.outputs is None else len(self.outputs)
        matrix = (self.rank, first.in_features) if side == "A" else (rows, self.rank)
        return matrix if first.expert is None else (len(self.holders(side)), *matrix)


class PairTensors:
    """Projections that are not adapted get zeros. `scale` is multiplied into every B."""

    def __init__(self, lora: Lora, pairs: Iterable[Pair], scale: float = 1.0) -> None:
        sides: tuple[Side, Side] = ("A", "B")
        self._places = {key: (pair, side) for pair in pairs for key, side in zip(pair.keys, sides, strict=True)}
        self._adapted, self._scale = {p.name for p in lora.adapted}, scale
        self._lora, self._dtype = lora, getattr(torch, lora.dtype)
        code = FLOAT_CODES[lora.dtype]
        self.specs = {key: TensorSpec(code, pair.shape(side)) for key, (pair, side) in self._places.items()}

    def content(self, key: str, factors: FactorSource) -> Iterator[Bytes]:
        """One projection at a time."""
        pair, side = self._places[key]
        for projection in pair.holders(side):
            a, b = self._padded(projection, pair.rank, factors)
            if side == "A":
                matrix = a if pair.inputs is None else a[:, list(pair.inputs)]
            else:
                matrix = self._scale * (b if pair.outputs is None else b[list(pair.outputs)])
            yield tensor_bytes(cast_checked(matrix, self._dtype, key))

    def write_as_peft_files(
        self, store: ObjectStore, factors: FactorSource, rank: int, targets: list[str]
    ) -> dict[str, FileRecord]:
        source = self._lora.source
        config = adapter_config(source, source.name, rank, self._lora.settings.scale / self._scale, targets)
        weights = store.write(ADAPTER_WEIGHTS, encode_file(self.specs, lambda key: self.content(key, factors)))
        return {ADAPTER_WEIGHTS: weights, ADAPTER_CONFIG: store.put(ADAPTER_CONFIG, encode_object(config))}

    def _padded(self, projection: Projection, rank: int, factors: FactorSource) -> Factors:
        if projection.name not in self._adapted:
            return torch.zeros(rank, projection.in_features), torch.zeros(projection.out_features, rank)
        a, b = factors(projection)
        return pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))


def peft_keys(path: str) -> tuple[str, str]:
    return factor_key(path, "A"), factor_key(path, "B")


def shared_side(projection: Projection, settings: LoraSettings) -> Side | None:
    if projection.stack_under(settings) is None:
        return None
    return "B" if projection.writes_hidden else "A"


def stacks(projections: Iterable[Projection]) -> dict[str, list[Projection]]:
    """By path. Routed experts are together under `….experts.up_proj` and the like; any other is alone."""
    found = defaultdict(list)
    for p in projections:
        found[p.name if p.expert is None else f"{p.name.rsplit('.', 2)[0]}.{p.target}"].append(p)
    return {path: sorted(stack, key=lambda p: p.expert or 0) for path, stack in found.items()}


def adapted_stacks(lora: Lora) -> dict[str, list[Projection]]:
    """With all experts of a layer, even if only one is adapted."""
    every = stacks(lora.projections)
    return {path: every[path] for path in stacks(lora.adapted)}
