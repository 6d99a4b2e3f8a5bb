"""Packed attention on a GPU: one launch forward and two backward, for sequences of any lengths.

torch's own variable-length attention has no fp32 form, lacks grouped queries in 2.11, and sums its backward pass with
atomics. These kernels follow FlashAttention's method: scores exist a tile at a time and are recomputed going back.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pissa_serve.actors.kernels.branches import Branches
from pissa_serve.actors.kernels.gpu.softmax import NO_WINDOW, TILE_BYTES, begin_softmax, continue_softmax, scores_of
from pissa_serve.actors.kernels.gpu.tiles import load_tile, own_block, store_tile, tile_size
from pissa_serve.actors.kernels.row_groups import RowGroups


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: RowGroups,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
    branches: Branches | None = None,
) -> Tensor:
    padded_size = tile_size(query.shape[2], 1024)
    height = tile_size(TILE_BYTES // (padded_size * query.itemsize), 64)
    shared = {
        "blocks": sequences.blocks(height),
        "ends": branches and branches.ends,
        "positions": branches and branches.positions,
        "window": window or NO_WINDOW,
        "scale": scale,
        "HEADS": query.shape[1],
        "KV_HEADS": key.shape[1],
        "SIZE": query.shape[2],
        "PADDED_SIZE": padded_size,
        "HEIGHT": height,
        "num_stages": 2,
    }
    inputs = query.contiguous(), key.contiguous(), value.contiguous()
    output: Tensor = _Attention.apply(*inputs, sinks, shared)  # type: ignore[no-untyped-call]
    return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, shared: dict[str, Any]
    ) -> Tensor:
        output, normalizers = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        _forward[len(shared["blocks"]), query.shape[1]](query, key, value, sinks, output, normalizers, **shared)
        ctx.save_for_backward(query, key, value, output, normalizers)
        ctx.shared = shared
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, output, normalizers = ctx.saved_tensors
        d_query, d_key, d_value, means = map(torch.empty_like, (query, key, value, normalizers))
        inputs, blocks = (query, key, value, gradients[0].contiguous(), normalizers, means), len(ctx.shared["blocks"])
        _backward_queries[blocks, query.shape[1]](*inputs, output, d_query, **ctx.shared)
        _backward_keys[blocks, key.shape[1]](*inputs, d_key, d_value, **ctx.shared)
        return d_query, d_key, d_value, None, None


@triton.jit
def _sees(
    queries: tl.tensor, keys: tl.tensor, end: tl.tensor, window: tl.tensor, ends: tl.tensor, positions: tl.tensor
) -> Any:
    """`ends` and `positions` are those of `Branches`, or None."""
    if ends is None:
        seen = queries - keys < window
    else:
        distances = tl.load(positions + queries, queries < end, 0) - tl.load(positions + keys, keys < end, 0)
        seen = (queries < tl.load(ends + keys, keys < end, 0)) & (distances < window)
    return (keys <= queries) & seen


@triton.jit
def _earliest_key(first: tl.tensor, start: tl.tensor, window: tl.tensor, ends: tl.tensor) -> Any:
    """In a tree, a row within the window may lie any number of rows back."""
    return tl.maximum(start, first - window + 1) if ends is None else start


@triton.jit
def _any(seen: tl.tensor) -> Any:
    """In a tree, many tiles hold only other branches."""
    return tl.max(seen.to(tl.int32)) > 0


@triton.jit
def _forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, sinks: tl.tensor, output: tl.tensor, normalizers: tl.tensor,
    blocks: tl.tensor, ends: tl.tensor, positions: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """A block of one head's queries. `normalizers` gets the logarithm of each one's sum of exponentials."""
    _, first, start, end = own_block(blocks)
    if first < end:
        head, rows, features = tl.program_id(1), first + tl.arange(0, HEIGHT), tl.arange(0, PADDED_SIZE)
        kv_head = head // (HEADS // KV_HEADS)
        q = load_tile(query + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)
        peak, mass, total = begin_softmax(HEIGHT, PADDED_SIZE)
        if sinks is not None:  # the backward pass meets it again in `normalizers`
            peak, mass = tl.maximum(peak, tl.load(sinks + head)), mass + 1
        for step in range(_earliest_key(first, start, window, ends), tl.minimum(first + HEIGHT, end), HEIGHT):
            others = step + tl.arange(0, HEIGHT)
            seen = _sees(rows[:, None], others[None, :], end, window, ends, positions)
            if ends is None or _any(seen):
                k = load_tile(key + kv_head * SIZE, KV_HEADS * SIZE, others, end, features, SIZE)
                v = load_tile(value + kv_head * SIZE, KV_HEADS * SIZE, others, end, features, SIZE)
                peak, mass, total = continue_softmax(peak, mass, total, scores_of(q, k, seen, scale), v)
        mass = tl.where(rows < end, mass, 1.0)
        store_tile(total / mass[:, None], output + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)
        tl.store(normalizers + rows * HEADS + head, peak + tl.log(mass), rows < end)


@triton.jit
def _backward_queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, d_output: tl.tensor, normalizers: tl.tensor, means: tl.tensor,
    output: tl.tensor, d_query: tl.tensor,
    blocks: tl.tensor, ends: tl.tensor, positions: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """A block of one head's queries. `means` gets each one's mean gradient of its weights, for `_backward_keys`."""
    _, first, start, end = own_block(blocks)
    if first < end:
        head, rows, features = tl.program_id(1), first + tl.arange(0, HEIGHT), tl.arange(0, PADDED_SIZE)
        kv_head = head // (HEADS // KV_HEADS)
        q = load_tile(query + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)
        d_o = load_tile(d_output + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)
        o = load_tile(output + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)
        mean = tl.sum(d_o.to(tl.float32) * o.to(tl.float32), 1)
        tl.store(means + rows * HEADS + head, mean, rows < end)
        normalizer = tl.load(normalizers + rows * HEADS + head, rows < end, 0.0)
        d_q = tl.zeros((HEIGHT, PADDED_SIZE), tl.float32)
        for step in range(_earliest_key(first, start, window, ends), tl.minimum(first + HEIGHT, end), HEIGHT):
            others = step + tl.arange(0, HEIGHT)
            seen = _sees(rows[:, None], others[None, :], end, window, ends, positions)
            if ends is None or _any(seen):
                k = load_tile(key + kv_head * SIZE, KV_HEADS * SIZE, others, end, features, SIZE)
                v = load_tile(value + kv_head * SIZE, KV_HEADS * SIZE, others, end, features, SIZE)
                weights = tl.exp(scores_of(q, k, seen, scale) - normalizer[:, None])
                d_scores = weights * (tl.dot(d_o, tl.trans(v), input_precision="ieee") - mean[:, None])
                d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision="ieee")
        store_tile(d_q * scale, d_query + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)


@triton.jit
def _backward_keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, d_output: tl.tensor, normalizers: tl.tensor, means: tl.tensor,
    d_key: tl.tensor, d_value: tl.tensor,
    blocks: tl.tensor, ends: tl.tensor, positions: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """A block of one head's keys and values, over all the query heads that share it."""
    _, first, _, end = own_block(blocks)
    if first < end:
        kv_head, rows, features = tl.program_id(1), first + tl.arange(0, HEIGHT), tl.arange(0, PADDED_SIZE)
        k = load_tile(key + kv_head * SIZE, KV_HEADS * SIZE, rows, end, features, SIZE)
        v = load_tile(value + kv_head * SIZE, KV_HEADS * SIZE, rows, end, features, SIZE)
        d_k, d_v = tl.zeros((HEIGHT, PADDED_SIZE), tl.float32), tl.zeros((HEIGHT, PADDED_SIZE), tl.float32)
        if ends is None:
            stop = tl.minimum(first + HEIGHT + window - 1, end)
        else:
            stop = tl.max(tl.load(ends + rows, rows < end, 0))
        for head in range(kv_head * (HEADS // KV_HEADS), (kv_head + 1) * (HEADS // KV_HEADS)):
            for step in range(first, stop, HEIGHT):
                others = step + tl.arange(0, HEIGHT)
                q = load_tile(query + head * SIZE, HEADS * SIZE, others, end, features, SIZE)
                d_o = load_tile(d_output + head * SIZE, HEADS * SIZE, others, end, features, SIZE)
                normalizer = tl.load(normalizers + others * HEADS + head, others < end, 0.0)
                mean = tl.load(means + others * HEADS + head, others < end, 0.0)
                scores = scores_of(k, q, _sees(others[None, :], rows[:, None], end, window, ends, positions), scale)
                weights = tl.exp(scores - normalizer[None, :])
                d_v = tl.dot(weights.to(d_o.dtype), d_o, d_v, input_precision="ieee")
                d_scores = weights * (tl.dot(v, tl.trans(d_o), input_precision="ieee") - mean[None, :])
                d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision="ieee")
        store_tile(d_k * scale, d_key + kv_head * SIZE, KV_HEADS * SIZE, rows, end, features, SIZE)
        store_tile(d_v, d_value + kv_head * SIZE, KV_HEADS * SIZE, rows, end, features, SIZE)
