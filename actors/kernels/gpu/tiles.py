"""What the Triton kernels share: a program's block of rows, and tiles of a matrix."""

from typing import Any

import torch
import triton
import triton.language as tl

ELEMENTS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def tile_size(wanted: int, largest: int) -> int:
    """A power of two from 16, which is the least that `tl.dot` takes."""
    return max(16, min(largest, 1 << max(0, wanted - 1).bit_length()))


@triton.jit
def own_block(blocks: tl.tensor) -> Any:
    """This program's row of `RowGroups.blocks`."""
    entry = blocks + 4 * tl.program_id(0)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def tile(
    matrix: tl.tensor, stride: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> Any:
    """Pointers to these rows and columns, and which of them lie before row `end` and column `width`."""
    pointers = matrix + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return pointers, (rows < end)[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(
    matrix: tl.tensor, stride: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> Any:
    pointers, inside = tile(matrix, stride, rows, end, columns, width)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(
    values: tl.tensor,
    matrix: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> None:
    pointers, inside = tile(matrix, stride, rows, end, columns, width)
    tl.store(pointers, values.to(matrix.dtype.element_ty), inside)
