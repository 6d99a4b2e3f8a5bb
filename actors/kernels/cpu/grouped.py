"""Grouped products on a CPU: the factors are stacked by one copy, and multiplied by one `grouped_mm`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels import cpu_products
from pissa_serve.actors.kernels.cpu_products import for_product, is_emulated
from pissa_serve.actors.kernels.factors import Factors
from pissa_serve.actors.kernels.row_groups import RowGroups


def contract(rows: Tensor, factors: Factors, groups: RowGroups, scales: Tensor | None) -> Tensor:
    stack = _stacked(factors, groups.owners_with_rows)
    inner = _multiply(for_product(rows.to(factors.dtype)), stack.mT, _ends(groups))
    if scales is not None:
        inner *= scales if groups.owners == 1 else scales[groups.row_owners, None]
    return inner.to(factors.dtype)


def expand(inner: Tensor, factors: Factors, groups: RowGroups, output: Tensor, add: bool) -> None:
    inner, stack = for_product(inner), _stacked(factors, groups.owners_with_rows)
    if len(stack) == 1 and output.dtype == stack.dtype:
        output.addmm_(inner, stack[0], beta=int(add))
    elif add:
        output.add_(_multiply(inner, stack, _ends(groups)))
    else:
        output.copy_(_multiply(inner, stack, _ends(groups)))


def accumulate(gradients: Factors, inner: Tensor, rows: Tensor, groups: RowGroups) -> None:
    owners, ends = groups.owners_with_rows, _ends(groups)
    inner, rows = for_product(inner), for_product(rows.to(inner.dtype))
    sums = inner.T @ rows if len(ends) == 1 else F.grouped_mm(_aligned(inner).T, _aligned(rows), offs=ends)
    segments = sums.reshape(gradients.experts, -1, gradients.rank, gradients.width).unbind(1)
    pairs = [
        (target, segment if target.shape == segment.shape else segment[:, : target.shape[1]])
        for target, segment in zip(_segments(gradients, owners), segments, strict=True)
        if target is not None
    ]
    if pairs:
        torch._foreach_add_([target for target, _ in pairs], [segment for _, segment in pairs])


def multiply_experts(rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
    few_rows = len(rows) <= cpu_products.FEW_ROWS * len(weights) and weights.stride(1) == 1
    if not is_emulated(weights) or few_rows:
        return _multiply(rows, weights, groups.ends)
    # Only a part of the weights exists in fp32 at a time.
    output, ends = rows.new_empty(len(rows), weights.shape[2]), [0, *groups.ends.tolist()]
    together = max(1, cpu_products.BLOCK_ELEMENTS // weights[0].numel())
    for first in range(0, len(weights), together):
        stop = min(first + together, len(weights))
        own = slice(ends[first], ends[stop])
        if own.start < own.stop:
            output[own] = _multiply(rows[own].float(), weights[first:stop].float(), groups.ends[first:stop] - own.start)
    return output


def _multiply(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Each group's rows [rows, k] times its matrix of `stack` [groups, k, n]."""
    if len(stack) == 1:
        return rows @ stack[0]
    stack = _aligned(stack) if stack.stride(2) == 1 else _aligned(stack.mT).mT
    product: Tensor = F.grouped_mm(_aligned(rows), stack, offs=ends)
    return product


def _aligned(matrices: Tensor) -> Tensor:
    """`grouped_mm` wants rows that begin a multiple of 16 bytes apart."""
    step, width = 16 // matrices.itemsize, matrices.shape[-1]
    if matrices.stride(-1) == 1 and matrices.stride(-2) % step == 0 and matrices.stride(-2) >= width:
        return matrices
    return matrices.new_empty(*matrices.shape[:-1], width + -width % step)[..., :width].copy_(matrices)


def _ends(groups: RowGroups) -> Tensor:
    """Without the groups of owners that have no rows, whose factors are not stacked."""
    owners = groups.owners_with_rows
    return groups.ends if len(owners) == groups.owners else groups.ends.view(-1, groups.owners)[:, owners].flatten()


def _stacked(factors: Factors, owners: Sequence[int]) -> Tensor:
    """[experts × owners, segments × rank, width]"""
    if factors.copies and tuple(owners) in factors.copies:
        return factors.copies[tuple(owners)]
    pieces = []
    for segment in _segments(factors, owners):
        missing = factors.rank
        if segment is not None:
            pieces.append(segment)
            missing -= segment.shape[1]
        if missing:
            pieces.append(_ZERO[factors.dtype].expand(factors.experts, missing, factors.width))
    joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
    stack = for_product(joined.reshape(-1, factors.segments * factors.rank, factors.width))
    if factors.copies is not None:
        factors.copies.clear()
        factors.copies[tuple(owners)] = stack
    return stack


def _segments(factors: Factors, owners: Sequence[int]) -> list[Tensor | None]:
    """Views [experts, the segment's own rank, width] of these owners' buffers."""
    places, width, views = factors.places.tolist(), factors.width, list[Tensor | None]()
    for owner in owners:
        buffer = factors.buffers[owner]
        for offset, rank in places[owner]:
            if buffer is None or not rank:
                views.append(None)
            else:
                shape, strides = (factors.experts, rank, width), (rank * width, width, 1)
                views.append(buffer.as_strided(shape, strides, buffer.storage_offset() + offset))
    return views


_ZERO = {dtype: torch.zeros((), dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)}
