"""Attention for the ends of sequences on a GPU: one launch, for any lengths."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pissa_serve.actors.kernels.gpu.softmax import NO_WINDOW, TILE_BYTES, begin_softmax, continue_softmax, scores_of
from pissa_serve.actors.kernels.gpu.tiles import load_tile, own_block, store_tile, tile_size
from pissa_serve.actors.kernels.row_groups import RowGroups


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pieces: RowGroups,
    sequences: RowGroups,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    query, padded_size = query.contiguous(), tile_size(query.shape[2], 1024)
    height = tile_size(TILE_BYTES // (padded_size * query.itemsize), 64)
    output, blocks = torch.empty_like(query), pieces.blocks(height)
    _continue[len(blocks), query.shape[1]](
        query, key.contiguous(), value.contiguous(), sinks, output, blocks, sequences.ends, sequences.sizes,
        window or NO_WINDOW, scale,
        HEADS=query.shape[1], KV_HEADS=key.shape[1], SIZE=query.shape[2], PADDED_SIZE=padded_size, HEIGHT=height,
        num_stages=2,
    )  # fmt: skip
    return output


@triton.jit
def _continue(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, sinks: tl.tensor, output: tl.tensor,
    blocks: tl.tensor, key_ends: tl.tensor, key_counts: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """A block of one head's queries. A query's own key lies `shift` rows after it."""
    sequence, first, _, end = own_block(blocks)
    if first < end:
        key_end = tl.load(key_ends + sequence)
        shift, key_start = key_end - end, key_end - tl.load(key_counts + sequence)
        head, rows, features = tl.program_id(1), first + tl.arange(0, HEIGHT), tl.arange(0, PADDED_SIZE)
        own_keys = head // (HEADS // KV_HEADS) * SIZE
        q = load_tile(query + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)
        peak, mass, total = begin_softmax(HEIGHT, PADDED_SIZE)
        if sinks is not None:
            peak, mass = tl.maximum(peak, tl.load(sinks + head)), mass + 1
        earliest = tl.maximum(key_start, first + shift - window + 1)
        for step in range(earliest, tl.minimum(first + shift + HEIGHT, key_end), HEIGHT):
            others = step + tl.arange(0, HEIGHT)
            k = load_tile(key + own_keys, KV_HEADS * SIZE, others, key_end, features, SIZE)
            v = load_tile(value + own_keys, KV_HEADS * SIZE, others, key_end, features, SIZE)
            back = rows[:, None] + shift - others[None, :]
            scores = scores_of(q, k, (back >= 0) & (back < window), scale)
            peak, mass, total = continue_softmax(peak, mass, total, scores, v)
        mass = tl.where(rows < end, mass, 1.0)
        store_tile(total / mass[:, None], output + head * SIZE, HEADS * SIZE, rows, end, features, SIZE)
