"""Fill a stage's parameters from a checkpoint, reading only this rank's slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pissa_serve.actors.formats.tensor_reader import is_finite
from pissa_serve.actors.models.geometry import Site
from pissa_serve.clients.errors import ModelError

Region = tuple[int | slice, ...]


class Weights(Protocol):
    def read(self, name: str, region: Region = ()) -> Tensor: ...


class Piece(NamedTuple):
    """Some rows of a parameter."""

    tensor: str | None
    """None: zeros."""
    region: Region
    rows: int | None = None
    """How many it takes up, if they may be more than its own. The others are zero."""
    transposed: bool = False


@dataclass(frozen=True)
class Binding:
    """A parameter, and the pieces that fill it from its first row on. Other rows are zero."""

    parameter: nn.Parameter
    pieces: Sequence[Piece]
    shape: torch.Size

    def load(self, weights: Weights, device: torch.device) -> None:
        """The rows of several experts follow each other."""
        value = torch.zeros(self.shape, dtype=self.parameter.dtype, device=device)
        rows, start, filled = value.flatten(0, 1) if value.ndim == 3 else value, 0, []
        for name, region, room, transposed in self.pieces:
            piece = weights.read(name, region) if name else rows[:0]
            piece = piece.to(device).T if transposed else piece
            filled.append((name, rows[start : start + len(piece)].copy_(piece)))
            start += room or len(piece)
        if not is_finite(value):
            name = next(name for name, piece in filled if not is_finite(piece))
            raise ModelError(f"{name} holds values that are not finite in {str(value.dtype).removeprefix('torch.')}.")
        self.parameter.data = value

    def unload(self) -> None:
        self.parameter.data = self.parameter.new_empty(0)


def rows_of(*ranges: range) -> Region:
    return tuple(slice(each.start, each.stop) for each in ranges)


def bind(parameter: nn.Parameter, name: str, rows: range | None = None) -> Binding:
    return Binding(parameter, [Piece(name, () if rows is None else rows_of(rows))], parameter.shape)


def bind_site(parameter: nn.Parameter, site: Site) -> Binding:
    stored = [(shard, shard.projections[expert].stored) for expert in range(site.experts) for shard in site.shards]
    pieces = [
        Piece(at.tensor, at.region(shard.outputs, shard.inputs), shard.width, at.transposed) for shard, at in stored
    ]
    return Binding(parameter, pieces, parameter.shape)
