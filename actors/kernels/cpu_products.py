"""16-bit products on processors that have no instructions for them, such as those with only AVX2.

There torch falls back on plain loops, which are up to sixty times as slow as fp32. These functions multiply in fp32 and
round once, as the instructions do.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_ELEMENTS = 2**21
"""How much of a weight exists in fp32 at a time."""
FEW_ROWS = 4
"""Up to so many, torch's forward loop is done before the weight could be converted."""

EMULATED = {
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
}


def is_emulated(tensor: Tensor) -> bool:
    return tensor.dtype in EMULATED and tensor.is_cpu


def for_product(tensor: Tensor) -> Tensor:
    return tensor.float() if is_emulated(tensor) else tensor


def frozen_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a gradient for the rows alone."""
    if not is_emulated(weight):
        return F.linear(rows, weight, bias)
    output: Tensor = _WidenedLinear.apply(rows, weight, bias)  # type: ignore[no-untyped-call]
    return output


def _blocks(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    height = max(1, BLOCK_ELEMENTS // max(1, weight.shape[1]))
    for start in range(0, len(weight), height):
        yield slice(start, start + height), weight[start : start + height].float()


class _WidenedLinear(torch.autograd.Function):
    """Converts the weight again for the backward pass, where autograd would keep an fp32 copy of the whole model."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        output = rows.new_empty(*rows.shape[:-1], len(weight))
        if rows.shape[:-1].numel() <= FEW_ROWS:
            return output.copy_(F.linear(rows, weight, bias))
        wide = rows.float()
        for columns, block in _blocks(weight):
            output[..., columns] = F.linear(wide, block, None if bias is None else bias[columns].float())
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,), (d_output,) = ctx.saved_tensors, gradients
        d_y = d_output.flatten(0, -2)
        d_x = d_y.new_zeros(len(d_y), weight.shape[1], dtype=torch.float32)
        for columns, block in _blocks(weight):
            d_x.addmm_(d_y[:, columns].float(), block)
        return d_x.to(weight.dtype).unflatten(0, d_output.shape[:-1]), None, None
