"""The method behind Unsloth's `init_lora_weights="pissa"`, as a baseline: randomized subspace iteration in fp32.

It takes the steps of unsloth 2026.10.9 (Halko, Martinsson and Tropp 2011, algorithms 4.4 and 5.1): max(r, 10) extra
columns, six iterations, and a Cholesky QR after every product. Only its second attempt after a breakdown is left out.
"""

from functools import cache

import torch
from torch import Tensor

ITERATIONS = 6
CHOLESKY_COLUMNS = 32
"""Narrower blocks get a Householder QR."""
EIGH_COLUMNS = 128
"""From this width on, the last small SVD is done by a symmetric eigensolver."""


def randomized_svd(weight: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Approximate u [m, r], s [r] and v [n, r] of a matrix with m ≥ n."""
    weight = weight.float()
    n = weight.shape[1]
    right = _start(n, min(n, rank + max(rank, 10))).to(weight.device)
    left = _product(weight, right, rough=True)
    for iteration in range(ITERATIONS):
        rough = iteration < ITERATIONS - 1
        right = _product(weight.T, _orthonormal(left), rough)
        left = _product(weight, _orthonormal(right), rough)
    left = _orthonormal(left)
    if left.shape[1] >= CHOLESKY_COLUMNS:
        left = _orthonormal(left, shifted=False)
    right, core = torch.linalg.qr(weight.T @ left)
    to_right, s, to_left = _small_svd(core, rank)
    return left @ to_left, s, right @ to_right


@cache
def _start(n: int, columns: int) -> Tensor:
    return torch.randn(n, columns, generator=torch.Generator().manual_seed(0))


def _product(a: Tensor, b: Tensor, rough: bool) -> Tensor:
    """A GPU takes the rough products in TF32."""
    if not (rough and a.is_cuda):
        return a @ b
    torch.set_float32_matmul_precision("high")
    try:
        return a @ b
    finally:
        torch.set_float32_matmul_precision("highest")


def _orthonormal(block: Tensor, shifted: bool = True) -> Tensor:
    """Uses the block up. The shift (Fukaya and others, 2020) keeps the factorization from breaking down."""
    height, width = block.shape
    if width < CHOLESKY_COLUMNS:
        return torch.linalg.qr(block).Q
    block /= block.abs().amax(0)
    block /= torch.linalg.vector_norm(block, dim=0)
    overlaps = block.T @ block
    if shifted:
        roundoff = torch.finfo(torch.float32).eps / 2
        overlaps.diagonal().add_(width * (13.2 * (width + 1) + 11 * height**0.5) * roundoff)
    triangle = torch.linalg.cholesky_ex(overlaps, upper=True).L
    return torch.linalg.solve_triangular(triangle, block, upper=True, left=False, out=block)


def _small_svd(core: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    width = len(core)
    if width < EIGH_COLUMNS:
        u, s, vh = torch.linalg.svd(core)
        return u[:, :rank], s[:rank], vh[:rank].T
    # With the core as a corner of a symmetric matrix, each eigenvector is a triplet's v above its u.
    values, vectors = torch.linalg.eigh(torch.nn.functional.pad(core, (0, width, width, 0)))
    v, u = (torch.nn.functional.normalize(half, dim=0) for half in vectors[:, -rank:].flip(1).split(width))
    return u, values[-rank:].flip(0), v
