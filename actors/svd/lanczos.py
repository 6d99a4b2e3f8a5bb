"""The top eigenvectors of a positive semi-definite operator, by block Lanczos with thick restarts.

Every block is orthogonalized against the whole basis. After each test of convergence the basis shrinks to its best
vectors and grows again from there. Vectors are rows here, so a block is contiguous in memory.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pissa_serve.actors.svd.sizing import SPARE_VECTORS, basis_size
from pissa_serve.actors.svd.tolerances import eigenpair_excess

Operator = Callable[[Tensor], Tensor]

TIE = 3e-4
"""Eigenvalues that differ by less than this share may be one multiple eigenvalue as far as the iteration can tell."""


def lanczos_eigenvectors(apply: Operator, like: Tensor, rank: int, block: int, seed: int) -> Tensor | None:
    """Return [rank, n] for an operator on rows shaped and typed `like`, or None if the iteration does not converge."""
    generator = torch.Generator().manual_seed(seed)
    found = _iterate(apply, like, rank, block, generator)
    # A block of b vectors sees at most b copies of an eigenvalue, and no residual reveals the missing ones.
    # A close neighbour can take the place of one copy, so b - 1 are already suspect.
    if found is not None and rank > block and _has_tie(found[0], block - 1):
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

    room = min(basis_size(rank, block), 3 * n // 4) // block * block
    kept = min(rank + 4 * block, room // 2)
    if kept < max(rank, block):
        return None
    basis, projected = like.new_empty(room, n), like.new_zeros(room, room, dtype=torch.float64)
    fresh = torch.linalg.qr(noise().T).Q.T
    done, steps, taken = 0, room // block, 0
    while taken * block < 2 * n:
        size = done + steps * block
        for start in range(done, size, block):
            # In exact arithmetic only the last two blocks overlap the image, or after a restart all that was kept.
            # The second pass removes rounding's share.
            end, recent = start + block, start - block if start > done else 0
            basis[start:end] = fresh
            image, so_far = apply(fresh), basis[:end]
            overlap = _remove(image, basis[recent:end])
            row = _remove(image, so_far)
            row[:, recent:].add_(overlap)
            projected[start:end, :end] = row
            fresh = _orthonormalize(image, so_far, overlap, noise)
        values, vectors = torch.linalg.eigh(projected[:size, :size])
        values, vectors = values.flip(0).to(like), vectors[:, -kept:].flip(1).T.to(like)
        if not taken:
            median = values[size // 2]
        taken += steps
        residuals = torch.linalg.vector_norm(vectors[:rank, -block:] @ image, dim=1)
        excess = max(eigenpair_excess(residuals, values[: rank + SPARE_VECTORS]))
        if excess <= 1:
            separate = not _has_tie(values[rank - 1 : rank + 1], 2)
            # Rounding has a share in every direction, and most of them lie so close that fp32 would show it.
            blurred = like.dtype == torch.float32 and median > 0.995 * values[rank - 1] and separate
            return None if blurred else (values[:rank], vectors[:rank] @ basis[:size])
        basis[:kept], projected[:kept, :kept] = vectors @ basis[:size], values[:kept].diag()
        done, steps = kept, min(_further_steps(excess, taken), (room - kept) // block)
    return None


def _further_steps(excess: float, taken: int) -> int:
    """Residuals fall faster the further the iteration has come."""
    return max(2, math.ceil(taken * math.log(excess) / 20))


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
