"""The top eigenvectors of a Gram matrix, by subspace iteration with Chebyshev filters.

The block is wider than the rank, so a multiple eigenvalue cannot hide copies. Vectors are rows, largest first.
"""

import math

import torch
from torch import Tensor

from pissa_serve.actors.svd.sizing import SPARE_VECTORS
from pissa_serve.actors.svd.tolerances import eigenpair_excess

ROUNDS = 10
MAX_DEGREE = 14


def filtered_eigenvectors(gram: Tensor, rank: int, seed: int) -> Tensor | None:
    """Return [rank, n] for a Gram matrix [n, n], or None if the iteration does not converge."""
    n, epsilon = len(gram), torch.finfo(gram.dtype).eps
    mean = float(gram.trace()) / n
    if not mean > 0:
        return None
    generator = torch.Generator().manual_seed(seed)
    block = torch.randn(rank + SPARE_VECTORS, n, generator=generator, dtype=torch.float32).to(gram)
    _filter(gram, block, block @ gram, mean, degree=3, locked=0)
    for round_ in range(ROUNDS):
        values, block, image = _ritz_pairs(gram, block)
        residuals = torch.addcmul(image[:rank], block[:rank], values[:rank, None], value=-1).norm(dim=1)
        excess = eigenpair_excess(residuals, values)
        if max(excess) <= 1:
            return block[:rank]
        # A huge eigenvalue would limit the degree, so the leading vectors sit out once they have converged.
        locked = next(i for i, one in enumerate(excess) if one > 1)
        spectrum = values.tolist()
        cut = max(spectrum[-1], epsilon * spectrum[0])
        fastest, slowest = _growth(spectrum[locked], cut), _growth(spectrum[rank - 1], cut)
        # The slowest vector must not drown in the fastest. The vectors are still mixed in the first round.
        headroom = -math.log(epsilon) * (1.3 if round_ else 0.75)
        safe, enough = headroom / max(fastest - slowest, 1e-3), math.log(4 * max(excess)) / max(slowest, 1e-3)
        _filter(gram, block, image, cut, max(1, min(int(safe), math.ceil(enough), MAX_DEGREE)), locked)
    return None


def _ritz_pairs(gram: Tensor, block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The best eigenvalues and eigenvectors within a block's span, and those vectors times the Gram matrix."""
    basis = torch.linalg.qr(block.T).Q.T
    image = basis @ gram
    values, rotation = torch.linalg.eigh(image @ basis.T)
    rotation = rotation.flip(1).T
    return values.flip(0), rotation @ basis, rotation @ image


def _growth(value: float, cut: float) -> float:
    """The logarithm of the factor by which each degree of the filter magnifies an eigenvalue's vector."""
    return math.acosh(max(1, 2 * value / cut - 1))


def _filter(gram: Tensor, block: Tensor, image: Tensor, cut: float, degree: int, locked: int) -> None:
    """Multiply all but a block's `locked` first rows, in place, by the Chebyshev polynomial that damps [0, cut].

    `image` is block·gram and is used up.
    """
    done, previous = block[:locked], block[locked:]
    current = image[locked:].mul_(2 / cut).sub_(previous)
    for _ in range(degree - 1):
        if locked:
            current.addmm_(current @ done.T, done, alpha=-1)
        previous, current = current, previous.add_(current, alpha=2).addmm_(current, gram, beta=-1, alpha=4 / cut)
    block[locked:] = current
