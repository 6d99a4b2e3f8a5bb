"""Attention over the cache on a GPU: one launch, which reads the blocks where they lie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pissa_serve.actors.kernels.gpu.softmax import NO_WINDOW, TILE_BYTES, begin_softmax, continue_softmax, scores_of
from pissa_serve.actors.kernels.gpu.tiles import load_tile, store_tile, tile_size
from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, Pages


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Pages,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    query = query.contiguous()
    output = torch.empty_like(query)
    (rows, heads, size), kv_heads = query.shape, keys.shape[1]
    sharing, padded_size = heads // kv_heads, tile_size(size, 1024)
    _attend[rows, kv_heads](
        query, keys, values, sinks, output, pages.blocks, pages.spans, window or NO_WINDOW, scale,
        KV_HEADS=kv_heads, SHARING=sharing, PADDED_SHARING=tile_size(sharing, 1024), SIZE=size, PADDED_SIZE=padded_size,
        BLOCK_TOKENS=BLOCK_TOKENS, KEYS=tile_size(TILE_BYTES // (padded_size * query.itemsize), 64), num_stages=2,
    )  # fmt: skip
    return output


@triton.jit
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor, output: tl.tensor,
    blocks: tl.tensor, spans: tl.tensor, window: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, PADDED_SHARING: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One sample's query heads that share one key head."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    prompt_start, prompt = tl.load(spans + 4 * row), tl.load(spans + 4 * row + 1)
    own_start, length = tl.load(spans + 4 * row + 2), prompt + tl.load(spans + 4 * row + 3)
    heads, features = tl.arange(0, PADDED_SHARING), tl.arange(0, PADDED_SIZE)
    own_heads = (row * KV_HEADS + kv_head) * (SHARING * SIZE)
    q = load_tile(query + own_heads, SIZE, heads, SHARING, features, SIZE)
    peak, mass, total = begin_softmax(PADDED_SHARING, PADDED_SIZE)
    if sinks is not None:
        peak, mass = tl.load(sinks + kv_head * SHARING + heads, heads < SHARING, 0.0), mass + 1
    for step in range(tl.maximum(0, length - window), length, KEYS):
        positions = step + tl.arange(0, KEYS)
        seen, in_prompt = positions < length, positions < prompt
        token = tl.where(in_prompt, positions, positions - prompt)
        block = tl.load(blocks + tl.where(in_prompt, prompt_start, own_start) + token // BLOCK_TOKENS, seen, 0)
        slots = block.to(tl.int64) * BLOCK_TOKENS + token % BLOCK_TOKENS
        offsets = ((slots * KV_HEADS + kv_head) * SIZE)[:, None] + features[None, :]
        inside = seen[:, None] & (features < SIZE)[None, :]
        scores = scores_of(q, tl.load(keys + offsets, inside, 0.0), seen[None, :], scale)
        peak, mass, total = continue_softmax(peak, mass, total, scores, tl.load(values + offsets, inside, 0.0))
    store_tile(total / mass[:, None], output + own_heads, SIZE, heads, SHARING, features, SIZE)
