"""Top singular triplets that come out the same however a matrix's rows are dealt to ranks.

The main solver's results differ between layouts by fp32's rounding. QPiSSA would magnify that: a value that falls on
the other side of a level's edge moves the next factors, and they move more values. This solver takes the same steps
from the same start on every layout, in fp64, and each step shrinks a difference instead of growing it.
"""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.pissa.tasks import block_width

TOLERANCE = 3e-6
"""Of an eigenpair of WᵀW: its residual, relative to its eigenvalue."""
ROUNDING = 1e-13
MAX_ROUNDS = 100
MAX_DEGREE = 8
MAX_GROWTH = 1e8
"""How much more a filter may magnify the first vector than the last, which loses as many digits."""


@dataclass(frozen=True)
class Team:
    """The ranks that hold a matrix's rows. `group` is None for a team of one."""

    group: dist.ProcessGroup | None

    def sum(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def leaders(self, tensor: Tensor) -> Tensor:
        """The first rank's value. Unlike machines might give a vector another sign, or stop at another round."""
        if self.group is not None:
            dist.broadcast(tensor := tensor.contiguous(), group=self.group, group_src=0)
        return tensor


@dataclass(frozen=True)
class Subspace:
    """The same on every rank."""

    vectors: Tensor
    """[n, k]: the top r right singular vectors, and then spare ones that speed up the iteration."""
    values: Tensor
    """[r]: the singular values."""
    error: float
    """The largest residual of a triplet, relative to σ₁."""


def random_start(columns: int, rank: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(columns, block_width(columns, rank), dtype=torch.float64, generator=generator) - 0.5


def top_subspace(rows: Tensor, start: Tensor, rank: int, team: Team) -> Subspace:
    """Collective. Subspace iteration with Chebyshev filters, on this rank's fp64 rows [m_local, n] from `start` [n, k].

    After `MAX_ROUNDS` it gives what it has, since a residual makes up for any factors.
    """

    def times_gram(block: Tensor) -> Tensor:
        return team.sum((rows @ block).T @ rows).T

    block = start.to(rows.device)
    for _ in range(MAX_ROUNDS):
        basis = team.leaders(torch.linalg.qr(block).Q)
        image = times_gram(basis)
        rising, rotation = torch.linalg.eigh(basis.T @ image)
        squares, rotation = rising.flip(0).clamp_min(0), rotation.flip(1)
        residuals = (image @ rotation - basis @ rotation * squares).norm(dim=0)
        agreed = team.leaders(torch.vstack((squares, residuals, rotation)))
        squares, residuals, rotation = agreed[0], agreed[1, :rank], agreed[2:]
        vectors, image = basis @ rotation, image @ rotation
        if (residuals <= TOLERANCE * squares[:rank] + ROUNDING * squares[0]).all():
            break
        # Chebyshev's polynomials stay within ±1 for eigenvalues from 0 to `edge`, and grow fastest beyond.
        edge = max(float(squares[-1]), ROUNDING * float(squares[0]))
        degree = min(MAX_DEGREE, int(math.log(MAX_GROWTH, 4 * float(squares[0]) / edge)))
        before, block = vectors, 2 / edge * image - vectors
        for _ in range(degree - 1):
            before, block = block, 4 / edge * times_gram(block) - 2 * block - before
    values = squares[:rank].sqrt()
    errors = residuals / (values * values[0]).clamp_min(math.sqrt(ROUNDING) * squares[0])
    signs = vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    return Subspace(team.leaders(vectors * signs), values, float(errors.nan_to_num().max()))
