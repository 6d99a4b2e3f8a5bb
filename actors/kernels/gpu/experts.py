"""The frozen experts' product on a GPU."""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pissa_serve.actors.kernels.gpu.tiles import load_tile, own_block, store_tile, tile_size
from pissa_serve.actors.kernels.row_groups import RowGroups

GROUPED_MM_GROUPS = 1024
GROUPED_MM_ARCHITECTURES = (9, 10)
"""Hopper, and Blackwell's data-centre cards."""


def multiply_experts(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    if _grouped_mm_is_one_kernel(rows, weights):
        product: Tensor = F.grouped_mm(rows, weights, offs=groups.ends)
        return product
    experts, depth, width = weights.shape
    output = rows.new_empty(len(rows), width)
    height, columns = tile_size(len(rows) // experts, 128), tile_size(width, 128)
    blocks = groups.blocks(height)
    _multiply[len(blocks), triton.cdiv(width, columns)](
        blocks, rows, weights, *weights.stride(), output, depth, width, height, columns, 128 // rows.itemsize
    )
    return output


def _grouped_mm_is_one_kernel(rows: Tensor, weights: Tensor) -> bool:
    """Otherwise it copies the offsets to the host, and launches a product for each expert."""
    experts, depth, width = weights.shape
    fits = rows.dtype == torch.bfloat16 and experts < GROUPED_MM_GROUPS and depth % 8 == 0 and width % 8 == 0
    return fits and _architecture(rows.device) in GROUPED_MM_ARCHITECTURES


@functools.cache
def _architecture(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@triton.jit
def _multiply(
    blocks: tl.tensor, inputs: tl.tensor,
    weights: tl.tensor, expert_stride: tl.tensor, depth_stride: tl.tensor, width_stride: tl.tensor,
    output: tl.tensor, depth: tl.tensor, width: tl.tensor,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, _, end = own_block(blocks)
    if first < end:
        rows, columns = first + tl.arange(0, HEIGHT), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        own = weights + expert.to(tl.int64) * expert_stride + columns[None, :] * width_stride
        total = tl.zeros((HEIGHT, COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            features = start + tl.arange(0, DEPTH)
            inside = (features < depth)[:, None] & (columns < width)[None, :]
            weight = tl.load(own + features[:, None] * depth_stride, inside, 0.0)
            total = tl.dot(load_tile(inputs, depth, rows, end, features, depth), weight, total, input_precision="ieee")
        store_tile(total, output, width, rows, end, columns, width)
