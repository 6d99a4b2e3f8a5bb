"""Grouped products on a CPU: the factors are stacked by one copy, and multiplied by one `grouped_mm`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels import cpu_products
from pissa_serve.actors.kernels.cpu_products import for_product, is_emulated
from pissa_serve.actors.kernels.factors import Factors
from pissa_serve.actors.kernels.row_groups import RowGroups

_ZERO = {dtype: torch.zeros((), dtype=dtype) for dtype in (torch.float32, torch.bfloat16)}


def contract(rows: Tensor, factors: Factors, groups: RowGroups, scales: Tensor | None) -> Tensor:
    stack = _stacked(factors, groups.owners_with_rows)
    inner = _multiply(_operand(rows, factors.dtype), stack.mT, _ends(groups))
    if scales is not None:
        inner *= scales if groups.owners == 1 else scales[groups.row_owners, None]
    return inner if inner.dtype == factors.dtype else inner.to(factors.dtype)


def expand(inner: Tensor, factors: Factors, groups: RowGroups, output: Tensor, add: bool) -> None:
    inner, stack = for_product(inner), _stacked(factors, groups.owners_with_rows)
    if stack.ndim == 2 and output.dtype == stack.dtype:
        output.addmm_(inner, stack, beta=int(add))
    elif add:
        output.add_(_multiply(inner, stack, _ends(groups)))
    else:
        output.copy_(_multiply(inner, stack, _ends(groups)))


def accumulate(gradients: Factors, inner: Tensor, rows: Tensor, groups: RowGroups) -> None:
    targets = _segments(gradients, groups.owners_with_rows)
    inner, rows = for_product(inner), _operand(rows, inner.dtype)
    if _experts_axis(gradients) or len(groups.owners_with_rows) > 1:
        sums = F.grouped_mm(_aligned(inner).T, _aligned(rows), offs=_ends(groups))
        if gradients.shared:
            sums = sums.unflatten(0, (gradients.experts, -1)).sum(0, dtype=torch.float32)
    elif len(targets) == 1 and targets[0] is not None and len(targets[0]) == gradients.rank and rows.itemsize == 4:
        targets[0].addmm_(inner.T, rows)
        return
    else:
        sums = inner.T @ rows
    segments = sums.reshape(*_experts_axis(gradients), -1, gradients.width).split(gradients.rank, -2)
    pairs = [
        (target, segment if target.shape == segment.shape else segment[..., : target.shape[-2], :])
        for target, segment in zip(targets, segments, strict=True)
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
    """Each group's rows [rows, k] times its matrix of `stack`, which is [groups, k, n], or [k, n] for one group."""
    if stack.ndim == 2:
        return rows.mm(stack)
    stack = _aligned(stack) if stack.stride(2) == 1 else _aligned(stack.mT).mT
    product: Tensor = F.grouped_mm(_aligned(rows), stack, offs=ends)
    return product


def _operand(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return for_product(rows if rows.dtype == dtype else rows.to(dtype))


def _aligned(matrices: Tensor) -> Tensor:
    """`grouped_mm` wants each row to begin at a multiple of 16 bytes."""
    step, width = 16 // matrices.itemsize, matrices.shape[-1]
    on_boundaries = matrices.storage_offset() % step == 0 and matrices.stride(-2) % step == 0
    if on_boundaries and matrices.stride(-1) == 1 and matrices.stride(-2) >= width:
        return matrices
    return matrices.new_empty(*matrices.shape[:-1], width + -width % step)[..., :width].copy_(matrices)


def _ends(groups: RowGroups) -> Tensor:
    """Without the groups of owners that have no rows, whose factors are not stacked."""
    owners = groups.owners_with_rows
    return groups.ends if len(owners) == groups.owners else groups.ends.view(-1, groups.owners)[:, owners].flatten()


def _stacked(factors: Factors, owners: list[int]) -> Tensor:
    """[experts × owners, segments × rank, width], without the first axis if all rows take the same matrix."""
    kept = factors.stacked
    stack = kept[1] if kept and kept[0] == owners else _joined(factors, owners)
    return stack.repeat(factors.experts, 1, 1) if factors.shared and len(owners) > 1 else stack


def _joined(factors: Factors, owners: list[int]) -> Tensor:
    """The matrices that differ, in one tensor."""
    pieces, padding = [], 0
    for segment in _segments(factors, owners):
        missing = factors.rank
        if segment is not None:
            pieces.append(segment)
            missing -= segment.shape[-2]
        if missing:
            padding += missing
            pieces.append(_ZERO[factors.dtype].expand(*_experts_axis(factors), missing, factors.width))
    stack = for_product(pieces[0] if len(pieces) == 1 else torch.cat(pieces, -2))
    if len(owners) > 1:
        stack = stack.view(-1, len(factors.segments) * factors.rank, factors.width)
    # Where ranks differ much, the padded copies would take many times the adapters' own memory.
    if factors.table.reused and 2 * padding <= len(owners) * len(factors.segments) * factors.rank:
        factors.stacked = owners, stack
    return stack


def _segments(factors: Factors, owners: Sequence[int]) -> list[Tensor | None]:
    """Views [experts, the segment's own rank, width] of these owners' buffers."""
    places, width, experts = factors.table.places[factors.site][factors.factor], factors.width, _experts_axis(factors)
    views: list[Tensor | None] = []
    for owner in owners:
        buffer = factors.table.buffers[owner]
        for offset, rank in places[owner][factors.segments.start : factors.segments.stop]:
            if buffer is None or not rank:
                views.append(None)
            else:
                strides = (rank * width, width, 1) if experts else (width, 1)
                views.append(buffer.as_strided((*experts, rank, width), strides, buffer.storage_offset() + offset))
    return views


def _experts_axis(factors: Factors) -> tuple[int, ...]:
    return (factors.experts,) if factors.experts > 1 and not factors.shared else ()
