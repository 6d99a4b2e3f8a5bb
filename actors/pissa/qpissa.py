"""QPiSSA: factors that also take up part of the error of quantizing their residual.

The first factors are PiSSA's. Each later iteration quantizes the residual, and decomposes what the matrix has beyond
that. A rank holds whole rows that begin with a new block, so it quantizes them alone, as one rank would.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.formats import nf4
from pissa_serve.actors.formats.checkpoint import Factors
from pissa_serve.actors.formats.nf4_layout import PIECE_VALUES, row_pieces
from pissa_serve.actors.formats.nf4_writer import updated
from pissa_serve.actors.formats.tensor_reader import cast_checked
from pissa_serve.actors.pissa.steady_svd import Subspace, Team, random_start, top_subspace
from pissa_serve.clients.schemas.init import QUANTIZE_ITERATIONS, InitRequest

GPU_PIECE_VALUES = 2**24


@dataclass(frozen=True)
class QuantizedSplit:
    factors: Factors
    """A, and this rank's rows of B, as they are stored."""
    singular_values: Tensor
    """Of the matrix itself."""
    measures: dict[str, float]
    """`energy`, `error`, `nf4_error` and `plain_nf4_error`, as the manifest has them."""


def split_quantized(weight: Tensor, name: str, settings: InitRequest, team: Team) -> QuantizedSplit:
    """Collective, with this rank's finite rows [m_local, in] on the device that is to compute."""
    rank, dtype = settings.rank, getattr(torch, settings.adapter_dtype)
    target = weight.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    squared_norm = team.sum(target.norm().square())
    plain = squared_norm.new_zeros(())
    for rows in _pieces(weight):
        plain += (target[rows] - nf4.rounded(weight[rows])).norm().square()

    spectrum = subspace = top_subspace(target, random_start(weight.shape[1], rank, settings.seed), rank, team)
    for iteration in range(settings.quantize_iterations or QUANTIZE_ITERATIONS):
        if iteration:
            subspace = top_subspace(target, subspace.vectors, rank, team)
        factors = _factors(target, subspace, settings.scale)
        a, b = (cast_checked(factor, dtype, f"{name}'s adapter").double() for factor in factors)
        for rows in _pieces(weight):
            residual = cast_checked(updated(weight[rows], a, b[rows], -settings.scale), torch.float32, name)
            target[rows].copy_(weight[rows]).sub_(nf4.rounded(residual))

    missed = target.addmm_(b, a, alpha=-settings.scale).norm().square()
    total = float(squared_norm)
    measures = {"energy": float(spectrum.values.square().sum()) / total if total else 1.0, "error": spectrum.error}
    for measure, squared in (("nf4_error", missed), ("plain_nf4_error", plain)):
        measures[measure] = (float(team.sum(squared)) / (total or 1.0)) ** 0.5
    return QuantizedSplit((a.to(dtype), b.to(dtype)), spectrum.values, measures)


def _factors(matrix: Tensor, subspace: Subspace, scale: float) -> Factors:
    """A = √(S/s)·Vᵀ, and these rows of B = U·√(S/s), where U = matrix·V/S."""
    values = subspace.values
    vectors = subspace.vectors[:, : len(values)]
    inverse = torch.where(values > 0, (values * scale).rsqrt(), 0)
    return (vectors * (values / scale).sqrt()).T.contiguous(), matrix @ vectors * inverse


def _pieces(weight: Tensor) -> Iterator[slice]:
    pieces = row_pieces(range(len(weight)), weight.shape[1], PIECE_VALUES if weight.is_cpu else GPU_PIECE_VALUES)
    return (slice(piece.start, piece.stop) for piece in pieces)
