"""When an iteration stops, and when its result is accepted.

Both measure a residual against its own eigenvalue or singular value. Measured against the largest, a residual says
nothing about the last triplets of a badly conditioned matrix.
"""

import math

import torch
from torch import Tensor

STOP = 3e-6
STOP_WHEN_CROWDED = 6e-7
"""A vector's error is its residual over the gap to what the iteration has not resolved, which may be only 0.2%."""
ACCEPT = 3e-5
ROUNDING = 1e-13
"""A residual this small relative to σ₁ is fp64's rounding, and is accepted whatever the singular value."""


def eigenpair_excess(residuals: Tensor, values: Tensor) -> list[float]:
    """How many times too large each wanted eigenpair's residual still is. At most 1 means converged.

    `values` are the falling eigenvalues of WᵀW: the wanted ones, then a block of spare ones.
    """
    wanted, epsilon = values[: len(residuals)], torch.finfo(values.dtype).eps
    stop = STOP_WHEN_CROWDED if values[-1] > 0.99 * wanted[-1] else STOP
    allowed = (stop * wanted).clamp_min(0.1 * epsilon * values[0]).clamp_min(1e-30)
    excess: list[float] = (residuals / allowed).tolist()
    if not math.isfinite(sum(excess)):
        raise FloatingPointError("the eigenpairs are not finite")
    return excess


def accepted(residuals: Tensor, values: Tensor) -> Tensor:
    """For residuals and falling singular values [batch, r], whether each matrix passes."""
    return (residuals <= ACCEPT * values + ROUNDING * values[:, :1]).all(1)
