"""Matrices that break naive solvers, wide enough for both iterations at RANK."""

from functools import cache

import torch

from tests.actors.svd.oracle import Optimum, random, slow_decay, with_spectrum

M, N, RANK = 400, 384, 24


def _leading(*values):
    return with_spectrum(torch.cat([torch.tensor(values, dtype=torch.float64), slow_decay(N)[len(values) :]]), M)


def _spike(size):
    matrix = with_spectrum(slow_decay(N), M)
    matrix[3, 5] = size
    return matrix


def _few_rows():
    matrix = torch.zeros(M, N)
    matrix[:5] = random(5, N)
    return matrix


HARD = {
    "slow decay": _leading,
    "flat noise": lambda: random(M, N),
    "a tie wider than the Lanczos block": lambda: _leading(*[1.0] * 22),
    "a near tie wider than the Lanczos block": lambda: _leading(*torch.linspace(1, 1 - 1e-6, 22).tolist()),
    "a tie across the rank": lambda: _leading(3.0, 2.0, *[1.0] * 60),
    "a small gap at the rank": lambda: _leading(*torch.linspace(2, 1, RANK).tolist(), 0.9989),
    "all tied": lambda: with_spectrum(torch.ones(N), M),
    "identity": lambda: torch.eye(M, N),
    "diagonal": lambda: torch.eye(M, N) * slow_decay(N).flip(0).float(),
    "constant": lambda: torch.ones(M, N),
    "few rows": _few_rows,
    "low rank with rounding": lambda: random(M, 5) @ random(5, N, seed=1),
    "steep": lambda: with_spectrum(0.5 ** torch.arange(N, dtype=torch.float64), M),
    "graded columns": lambda: random(M, N) * 0.7 ** torch.arange(N).clamp_max(60),
    "outlier 30": lambda: _leading(30.0),
    "outlier 1e4": lambda: _leading(1e4),
    "spike 1e9": lambda: _spike(1e9),
    "tiny": lambda: _leading() * 1e-30,
    "huge": lambda: _leading() * 1e30,
}


@cache
def optimum(name):
    return Optimum(HARD[name](), RANK)
