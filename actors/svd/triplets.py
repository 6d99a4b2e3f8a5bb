"""The solver's result, and the adapter factors that PiSSA makes of it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Triplets:
    """The top singular triplets of a batch of matrices, on the CPU. All but `u` is identical on every rank."""

    u: Tensor
    """[batch, m_local, r], fp32: this rank's rows of the left vectors."""
    s: Tensor
    """[batch, r], fp32: the singular values, largest first."""
    v: Tensor
    """[batch, n, r], fp32: the right vectors."""
    energy: Tensor
    """[batch]: the share of the squared Frobenius norm captured; 1 for a zero matrix."""
    error: Tensor
    """[batch]: the largest residual of a triplet against the matrix, relative to σ₁."""
    routes: tuple[str, ...]
    """How each matrix was solved: `gram`, `krylov`, `gram64`, `krylov64` or `full`, then `+cpu` if it was redone."""


def pissa_factors(triplets: Triplets, scale: float) -> tuple[Tensor, Tensor]:
    """Return left [batch, m_local, r] and right [batch, r, n]; scale · left · right is the best rank-r fit."""
    root = (triplets.s.double() / scale).sqrt().float().unsqueeze(-2)
    return (triplets.u * root).contiguous(), (triplets.v * root).mT.contiguous()
