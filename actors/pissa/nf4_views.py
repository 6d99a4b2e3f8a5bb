"""Models with NF4 matrices as floats in the source's shapes, for verification. Only the rows asked for are made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.formats import nf4
from pissa_serve.actors.formats.checkpoint import Factors
from pissa_serve.actors.formats.nf4_layout import BLOCK, SCALES, Nf4Layout, aligned_rows, row_pieces
from pissa_serve.actors.formats.nf4_writer import updated_rows
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.tensor_reader import TensorReader


@dataclass(frozen=True)
class Nf4View:
    layout: Nf4Layout
    floats: TensorReader
    """Has the tensors that are not quantized."""
    pieces: Callable[[Projection, range], Iterator[Tensor]]
    """Consecutive pieces of a run of rows that holds whole blocks."""

    def read(self, name: str, region: tuple[int | slice, ...] = ()) -> Tensor:
        if (p := self.layout.matrices.get(name)) is None:
            return self.floats.read(name, region)
        slices = [part for part in region if isinstance(part, slice)] + [slice(None)] * (2 - len(region))
        rows, columns = slices[::-1] if p.stored.transposed else slices
        outputs, unit = range(p.out_features)[rows], aligned_rows(p.in_features)
        covering = range(outputs.start // unit * unit, min(-(-outputs.stop // unit) * unit, p.out_features))
        result = torch.empty(len(covering), len(range(p.in_features)[columns]), dtype=getattr(torch, self.layout.dtype))
        done = 0
        for piece in self.pieces(p, covering):
            result[done : done + len(piece)] = piece[:, columns]
            done += len(piece)
        result = result[outputs.start - covering.start :][: len(outputs)]
        return result.T.contiguous() if p.stored.transposed else result


def written_residual(layout: Nf4Layout, files: TensorReader) -> Nf4View:
    def pieces(p: Projection, rows: range) -> Iterator[Tensor]:
        for piece in row_pieces(rows, p.in_features):
            first, end = piece.start * p.in_features, piece.stop * p.in_features
            codes = files.read(p.stored.tensor, (slice(first // 2, -(-end // 2)),))
            scales = files.read(p.stored.tensor + SCALES, (slice(first // BLOCK, -(-end // BLOCK)),))
            yield nf4.dequantize(codes.flatten(), scales, len(piece), p.in_features)

    return Nf4View(layout, files, pieces)


def rounded_source(
    layout: Nf4Layout, source: TensorReader, factors: Callable[[Projection], Factors | None], scale: float
) -> Nf4View:
    """The source, plus the error of quantizing its residual under these factors. Without any, that is plain NF4."""

    def pieces(p: Projection, rows: range) -> Iterator[Tensor]:
        for weight, residual in updated_rows(source, p, rows, factors(p), -scale):
            yield nf4.rounded(residual) + (weight - residual)

    return Nf4View(layout, source, pieces)
