"""From a subspace to signed triplets, checked against the matrix itself."""

import torch
from torch import Tensor

from pissa_serve.actors.svd.rows import Rows
from pissa_serve.actors.svd.tolerances import accepted
from pissa_serve.actors.svd.triplets import Triplets


def extract(rows: Rows, subspace: Tensor, route: str) -> tuple[Triplets, list[int]]:
    """Each matrix's best triplets within a subspace [batch, n, r], and the matrices whose triplets fail the check."""
    u, s, v = _rayleigh_ritz(rows, subspace)
    # W·v = σ·u holds by construction, so the other half of the definition is the one to test.
    image, total = rows.transposed_times(u), rows.squared_norm()

    def judge() -> list[Tensor]:
        values = s.double()
        residuals = torch.linalg.vector_norm(image - v * s.unsqueeze(1), dim=1, dtype=torch.float64)
        if not (residuals.sum() + total.sum()).isfinite():
            raise FloatingPointError("the triplets are not finite")
        energy = torch.where(total > 0, values.square().sum(1) / total, 1).clamp_max(1)
        error = torch.where(total > 0, residuals.amax(1) / values[:, 0], 0)
        return [torch.stack([energy, error, accepted(residuals, values).double()])]

    energy, error, passed = rows.exchange.from_leader(judge, total, (3, rows.batch))[0].cpu()
    u, s, v, energy, error = (field.float().cpu() for field in (u, s.cpu() * rows.unit.unsqueeze(1), v, energy, error))
    failed = [index for index, passes in enumerate(passed.tolist()) if not passes]
    return Triplets(u, s, v, energy, error, (route,) * rows.batch), failed


def _rayleigh_ritz(rows: Rows, subspace: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The SVD of W·subspace, through each rank's QR. Nothing is divided by σ, so u is orthonormal at any rank."""
    rank, exchange = subspace.shape[2], rows.exchange
    q, triangle = torch.linalg.qr(rows.times(subspace))
    heights = [min(height, rank) for height in rows.heights]
    start = sum(heights[: exchange.index])
    mine = slice(start, start + heights[exchange.index])
    stacked = q.new_zeros(rows.batch, sum(heights), rank)
    stacked[:, mine] = triangle
    stacked = exchange.sum(stacked)

    def solve() -> list[Tensor]:
        left, s, right = (part.to(q) for part in torch.linalg.svd(stacked.cpu().double(), full_matrices=False))
        v = subspace @ right.mT
        signs = _signs(v)
        return [left * signs, s, v * signs]

    left, s, v = exchange.from_leader(solve, q, stacked.shape, (rows.batch, rank), subspace.shape)
    return q @ left[:, mine], s, v


def _signs(v: Tensor) -> Tensor:
    """Signs [batch, 1, r] that make Σⱼ vⱼ·sin(j²) positive.

    The usual rule, a positive largest entry, is left to rounding whenever two entries have the same size.
    """
    probe = torch.arange(1, v.shape[1] + 1, dtype=torch.float64).square().sin().to(v)
    return torch.where(probe.unsqueeze(0) @ v < 0, -1, 1).to(v)
