"""Attention's running softmax, which meets the keys a tile at a time."""

from typing import Any

import triton
import triton.language as tl

NO_WINDOW = 2**30
TILE_BYTES = 2**14
"""Of a tile of queries, keys or values, so that a program fits the 99 KiB of shared memory of the smaller cards."""


@triton.jit
def begin_softmax(HEIGHT: tl.constexpr, SIZE: tl.constexpr) -> Any:
    """Each query's highest score, its sum of exponentials and its sum of weighted values.

    The highest score starts finite, so that a tile of which a query sees nothing gives no NaN.
    """
    peak = tl.full((HEIGHT,), -1e30, tl.float32)
    return peak, tl.zeros((HEIGHT,), tl.float32), tl.zeros((HEIGHT, SIZE), tl.float32)


@triton.jit
def scores_of(left: tl.tensor, right: tl.tensor, seen: tl.tensor, scale: tl.tensor) -> Any:
    return tl.where(seen, tl.dot(left, tl.trans(right), input_precision="ieee") * scale, float("-inf"))


@triton.jit
def continue_softmax(peak: tl.tensor, mass: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor) -> Any:
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    return new_peak, mass * decay + tl.sum(weights, 1), total
