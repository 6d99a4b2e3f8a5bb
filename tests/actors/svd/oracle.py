"""An fp64 SVD to judge the solver by, matrices with chosen spectra, and a way to solve them on several ranks."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist

from pissa_serve.actors.svd import pissa_factors, solver, top_triplets
from tests.ranks import run_ranks

ENERGY_BOUND = 1e-5
PRODUCT_BOUND = 1e-3
CLEAR_GAP = 1e-3


class Optimum:
    """The best rank-r fit of one matrix."""

    def __init__(self, matrix, rank):
        self.matrix = matrix
        u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
        self.s, self.left, self.right = s[:rank], u[:, :rank] * s[:rank], vh[:rank].clone()
        self.energy = float(self.s.square().sum() / s.square().sum())
        self.gap = float(1 - s[rank] / s[rank - 1]) if rank < len(s) else 1

    def energy_missed(self, triplets):
        """How much more B·A leaves behind than the optimum does, as a share of what the optimum captures."""
        matrix = self.matrix.double()
        captured = matrix.square().sum() - (matrix - product(triplets)).square().sum()
        return abs(float(1 - captured / self.s.square().sum()))

    def product_error(self, triplets):
        return float((product(triplets) - self.left @ self.right).norm() / self.s.norm())

    def check(self, triplets):
        assert_orthonormal(triplets)
        torch.testing.assert_close(triplets.s[0].double(), self.s, rtol=1e-5, atol=1e-12 * float(self.s[0]))
        assert abs(float(triplets.energy) - self.energy) <= ENERGY_BOUND
        assert self.energy_missed(triplets) <= ENERGY_BOUND
        if self.gap >= CLEAR_GAP:
            assert self.product_error(triplets) <= PRODUCT_BOUND


def product(triplets):
    left, right = pissa_factors(triplets, 0.5)
    return 0.5 * left[0].double() @ right[0].double()


def assert_orthonormal(triplets):
    for vectors in (triplets.u[0], triplets.v[0]):
        torch.testing.assert_close(vectors.T @ vectors, torch.eye(vectors.shape[1]), rtol=0, atol=1e-5)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@cache
def orthonormal(m, n, seed):
    return torch.linalg.qr(random(m, n, seed=seed).double()).Q


def with_spectrum(values, m):
    n = len(values)
    return (orthonormal(m, n, 1) * values.double() @ orthonormal(n, n, 2).T).float()


def slow_decay(n):
    return (torch.arange(n, dtype=torch.float64) + 4) ** -0.25


def forced(route):
    """Take a route whatever the shape, so that small matrices reach all of the solver."""
    return mock.patch.object(solver, "choose_route", return_value=route) if route else nullcontext()


def solve_on_ranks(count, problems, route=None, cuts=None):
    """Solve (matrix, rank) pairs with the rows cut evenly or at `cuts`, and join the ranks' results."""
    return [joined(parts) for parts in zip(*run_ranks(count, _solve_rows, problems, route, cuts), strict=True)]


def joined(parts):
    for part in parts:
        assert part.routes == parts[0].routes
        assert all(torch.equal(getattr(part, name), getattr(parts[0], name)) for name in ("s", "v", "energy", "error"))
    return replace(parts[0], u=torch.cat([part.u for part in parts], dim=1))


def my_rows(matrix, cuts=None):
    return matrix.tensor_split(cuts or dist.get_world_size())[dist.get_rank()][None]


def _solve_rows(problems, route, cuts):
    with forced(route):
        return [top_triplets(my_rows(matrix, cuts), rank, group=dist.group.WORLD) for matrix, rank in problems]
