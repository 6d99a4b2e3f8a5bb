"""Multiply each row by its own expert's frozen weight, in one operation for all experts."""

from typing import Any

import torch
from torch import Tensor

from pissa_serve.actors.kernels.cpu import grouped
from pissa_serve.actors.kernels.row_groups import RowGroups


def experts_linear(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    """[rows, in] and [experts, out, in] give [rows, out], with a gradient for the rows alone."""
    output: Tensor = _ExpertsLinear.apply(rows, weights, groups.by_expert)  # type: ignore[no-untyped-call]
    return output


def _multiply(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, weights.shape[2])
    if not rows.is_cuda:
        return grouped.multiply_experts(rows, weights, groups)
    from pissa_serve.actors.kernels.gpu.experts import multiply_experts

    return multiply_experts(rows.contiguous(), weights, groups)


class _ExpertsLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        ctx.weights, ctx.groups = weights, groups
        return _multiply(rows, weights.mT, groups)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(gradients[0], ctx.weights, ctx.groups), None, None
