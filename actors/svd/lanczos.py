"""The top eigenvectors of a positive semi-definite operator, by block Lanczos with full reorthogonalization.

Vectors are rows here, so a block is contiguous in memory.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pissa_serve.actors.svd.tolerances import eigenpair_excess

Operator = Callable[[Tensor], Tensor]

BLOCK = 16
TIE = 3e-4
"""Eigenvalues that differ by less than this share may be one multiple eigenvalue as far as the iteration can tell."""


def lanczos_eigenvectors(apply: Operator, like: Tensor, rank: int, seed: int) -> Tensor | None:
    """Return [rank, n] for an operator on rows shaped and typed `like`, or None if the iteration does not converge."""
    generator = torch.Generator().manual_seed(seed)
    found = _iterate(apply, like, rank, BLOCK, generator)
    if found is not None and rank > BLOCK and _has_tie(found[0], BLOCK):
        # A block of b vectors sees at most b copies of an eigenvalue, and no residual reveals the missing ones.
        found = _iterate(apply, like, rank, rank, generator)
    return None if found is None else found[1]


def _has_tie(values: Tensor, count: int) -> bool:
    """Whether `count` consecutive values of a falling sequence are the same."""
    first, last = values[: len(values) - count + 1], values[count - 1 :]
    return bool((first - last <= TIE * first).any())


def _iterate(
    apply: Operator, like: Tensor, rank: int, block: int, generator: torch.Generator
) -> tuple[Tensor, Tensor] | None:
    n = like.shape[-1]

    def noise() -> Tensor:
        return torch.randn(block, n, generator=generator, dtype=torch.float32).to(like)

    limit = 3 * n // 4 // block * block
    basis, projected = like.new_empty(0, n), like.new_empty(0, 0)
    fresh = torch.linalg.qr(noise().T).Q.T
    steps = _first_steps(rank, block)
    while len(basis) < limit:
        done, size = len(basis), min(limit, len(basis) + steps * block)
        basis = torch.nn.functional.pad(basis, (0, 0, 0, size - done))
        projected = torch.nn.functional.pad(projected, (0, size - done, 0, size - done))
        for start in range(done, size, block):
            end, recent = start + block, max(0, start - block)
            basis[start:end] = fresh
            image = apply(basis[start:end])
            # In exact arithmetic only the last two blocks overlap the image; the second pass removes rounding's share.
            overlap = _remove(image, basis[recent:end])
            projected[start:end, :end] = _remove(image, basis[:end])
            projected[start:end, recent:end] += overlap
            fresh = _orthonormalize(image, basis[:end], overlap, noise)
        values, vectors = torch.linalg.eigh(projected)
        median = values[size // 2]
        values, vectors = values[-rank - BLOCK :].flip(0), vectors[:, -rank:].flip(1).T
        residuals = torch.linalg.vector_norm(vectors[:, -block:] @ image, dim=1)
        excess = max(eigenpair_excess(residuals, values))
        if excess <= 1:
            separate = not _has_tie(values[rank - 1 : rank + 1], 2)
            # Rounding has a share in every direction, and most of them lie so close that fp32 would show it.
            blurred = like.dtype == torch.float32 and median > 0.995 * values[rank - 1] and separate
            return None if blurred else (values[:rank], vectors @ basis)
        steps = _further_steps(excess, size // block)
    return None


def _first_steps(rank: int, block: int) -> int:
    """A convergence test costs several steps, so the first comes only when it has a chance."""
    return math.ceil(3 * rank / block) + 12


def _further_steps(excess: float, taken: int) -> int:
    """Residuals fall faster the further the iteration has come."""
    return max(2, math.ceil(taken * math.log(excess) / 30))


def _remove(block: Tensor, basis: Tensor) -> Tensor:
    """Subtract in place a block's components along an orthonormal basis, and return them."""
    overlap = torch.mm(block, basis.T)
    block.addmm_(overlap, basis, alpha=-1)
    return overlap


def _orthonormalize(block: Tensor, basis: Tensor, removed: Tensor, noise: Callable[[], Tensor]) -> Tensor:
    """Orthonormal rows that span a block, which is orthogonal to the basis since `removed` was taken from it."""
    q: Tensor
    q, r = torch.linalg.qr(block.T)
    lengths = [abs(length) for length in r.diagonal().tolist()]
    rounding = torch.finfo(block.dtype).eps * float(torch.linalg.vector_norm(removed))
    if min(lengths) > max(0.1 * max(lengths), 100 * rounding):
        return q.T
    # Dividing by a short length magnifies what is left of the basis, and a length of zero leaves no direction at all.
    # Noise below the rounding error supplies new directions without disturbing the true ones.
    fresh = block + noise() * max(rounding / basis.shape[1], 1e-30)
    for _ in range(2):
        _remove(fresh, basis)
        fresh = torch.linalg.qr(fresh.T).Q.T
    return fresh
