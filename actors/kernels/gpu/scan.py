"""The scan on a GPU: one launch, in which a program walks one sequence with some columns of one head's state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pissa_serve.actors.kernels.gpu.tiles import load_tile, store_tile, tile_size
from pissa_serve.actors.kernels.row_groups import RowGroups


def scan(transitions: Tensor, increments: Tensor, sequences: RowGroups, backward: bool) -> Tensor:
    states, (_, heads, size, width) = torch.zeros_like(increments), increments.shape
    columns = tile_size(width, 32)
    _scan[len(sequences.ends), heads, triton.cdiv(width, columns)](
        transitions, increments, states, sequences.ends,
        HEADS=heads, SIZE=size, PADDED_SIZE=tile_size(size, 1024), WIDTH=width, COLUMNS=columns, BACKWARD=backward,
        num_stages=1, num_warps=8,
    )  # fmt: skip
    return states


@triton.jit
def _scan(
    transitions: tl.tensor, increments: tl.tensor, states: tl.tensor, ends: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(ends + sequence - 1, sequence > 0, 0), tl.load(ends + sequence)
    rows, columns = tl.arange(0, PADDED_SIZE), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    state = tl.zeros((PADDED_SIZE, COLUMNS), tl.float32)
    for step in range(end - start):
        chunk = end - 1 - step if BACKWARD else start + step
        first_row = (chunk.to(tl.int64) * HEADS + head) * SIZE
        store_tile(state, states + first_row * WIDTH, WIDTH, rows, SIZE, columns, WIDTH)
        transition = load_tile(transitions + first_row * SIZE, SIZE, rows, SIZE, rows, SIZE)
        if BACKWARD:
            transition = tl.trans(transition)
        increment = load_tile(increments + first_row * WIDTH, WIDTH, rows, SIZE, columns, WIDTH)
        state = tl.dot(transition, state, increment, input_precision="ieee")
