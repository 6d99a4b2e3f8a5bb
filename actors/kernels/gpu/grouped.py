"""Grouped low-rank products on a GPU. Each launch serves all experts and owners, and reads factors where they lie."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pissa_serve.actors.kernels.factors import Factors
from pissa_serve.actors.kernels.gpu.tiles import (
    ELEMENTS,
    load_tile,
    own_block,
    store_tile,
    tile_size,
)
from pissa_serve.actors.kernels.row_groups import RowGroups

FEATURES = 64
"""The width of a tile."""
ENOUGH_PROGRAMS = 256
"""To keep a card busy. A dense product with few columns gets there by lower blocks."""
_VARYING = ("table_stride", "owners", "segments", "rank")
"""Triton would otherwise compile anew when one of these becomes 1 or a multiple of 16."""


def contract(rows: Tensor, factors: Factors, groups: RowGroups, scales: Tensor | None) -> Tensor:
    inner = rows.new_empty(len(rows), len(factors.segments) * factors.rank, dtype=factors.dtype)
    shared = _arguments(factors, groups, rows, inner)
    if factors.experts == 1:
        shared["HEIGHT"] = min(shared["HEIGHT"], tile_size(len(rows) // ENOUGH_PROGRAMS, 64))
    blocks = groups.blocks(shared["HEIGHT"])
    _contract[len(blocks), triton.cdiv(inner.shape[1], shared["COLUMNS"])](blocks, scales, **shared)
    return inner


def expand(inner: Tensor, factors: Factors, groups: RowGroups, output: Tensor, add: bool) -> None:
    shared = _arguments(factors, groups, output, inner)
    blocks = groups.blocks(shared["HEIGHT"])
    _expand[len(blocks), triton.cdiv(factors.width, FEATURES)](blocks, ADD=add, **shared)


def accumulate(gradients: Factors, inner: Tensor, rows: Tensor, groups: RowGroups) -> None:
    shared = _arguments(gradients, groups, rows, inner)
    matrices = groups.owners if gradients.shared else len(groups.ends)
    grid = matrices, triton.cdiv(gradients.width, FEATURES), triton.cdiv(inner.shape[1], shared["COLUMNS"])
    _accumulate[grid](groups.ends, len(groups.ends), **shared)


def _arguments(factors: Factors, groups: RowGroups, outer: Tensor, inner: Tensor) -> dict[str, Any]:
    """`outer` is [rows, width] and `inner` [rows, segments × rank]."""
    assert outer.stride(1) == inner.stride(1) == 1
    return {
        "outer": outer,
        "outer_stride": outer.stride(0),
        "inner": inner,
        "inner_stride": inner.stride(0),
        "table": factors.addresses,
        "table_stride": factors.addresses.stride(0),
        "owners": groups.owners,
        "segments": len(factors.segments),
        "rank": factors.rank,
        "width": factors.width,
        "ELEMENT": ELEMENTS[factors.dtype],
        "ALIGNED": factors.table.aligned and factors.width * factors.dtype.itemsize % 16 == 0,
        "SHARED": factors.shared,
        # Three tensor-core products on split operands keep about 21 of fp32's 24 bits. Beside a 16-bit base that is
        # exact enough, and plain fp32 would have no tensor cores at all.
        "PRECISION": "tf32x3" if inner.dtype == torch.float32 != outer.dtype else "ieee",
        "HEIGHT": tile_size(groups.rows // len(groups.ends), 64),
        "COLUMNS": tile_size(inner.shape[1], 64),
        "FEATURES": FEATURES,
    }


@triton.jit
def _factor_rows(
    table: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    segments: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    ELEMENT: tl.constexpr,
    ALIGNED: tl.constexpr,
    SHARED: tl.constexpr,
) -> Any:
    """For these columns of `inner`, a pointer to the row of the owner's factors, and whether there is one."""
    segment, row = columns // rank, columns % rank
    address = tl.load(table + 2 * segment, segment < segments, 0)
    own_rank = tl.load(table + 2 * segment + 1, segment < segments, 0)
    starts = address.to(tl.pointer_type(ELEMENT)) + (row if SHARED else expert * own_rank + row) * width
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    return starts[:, None], (row < own_rank)[:, None]


@triton.jit(do_not_specialize=_VARYING)
def _contract(
    blocks: tl.tensor, scales: tl.tensor,
    outer: tl.tensor, outer_stride: tl.tensor, inner: tl.tensor, inner_stride: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, owners: tl.tensor,
    segments: tl.tensor, rank: tl.tensor, width: tl.tensor,
    ELEMENT: tl.constexpr, ALIGNED: tl.constexpr, SHARED: tl.constexpr, PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """inner = scale · outer · factorsᵀ, for a block of rows and a tile of columns."""
    group, first, _, end = own_block(blocks)
    if first < end:
        rows, columns = first + tl.arange(0, HEIGHT), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        own = table + group % owners * table_stride
        starts, present = _factor_rows(own, group // owners, columns, segments, rank, width, ELEMENT, ALIGNED, SHARED)
        total = tl.zeros((HEIGHT, COLUMNS), tl.float32)
        for start in range(0, width, FEATURES):
            features = start + tl.arange(0, FEATURES)
            values = load_tile(outer, outer_stride, rows, end, features, width).to(ELEMENT)
            factor = tl.load(starts + features[None, :], present & (features < width)[None, :], 0.0)
            total = tl.dot(values, tl.trans(factor), total, input_precision=PRECISION)
        if scales is not None:
            total *= tl.load(scales + group % owners)
        store_tile(total, inner, inner_stride, rows, end, columns, segments * rank)


@triton.jit(do_not_specialize=_VARYING)
def _expand(
    blocks: tl.tensor,
    outer: tl.tensor, outer_stride: tl.tensor, inner: tl.tensor, inner_stride: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, owners: tl.tensor,
    segments: tl.tensor, rank: tl.tensor, width: tl.tensor,
    ELEMENT: tl.constexpr, ALIGNED: tl.constexpr, SHARED: tl.constexpr, PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """outer (+)= inner · factors, for a block of rows and a tile of features."""
    group, first, _, end = own_block(blocks)
    if first < end:
        rows, features = first + tl.arange(0, HEIGHT), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
        own, expert = table + group % owners * table_stride, group // owners
        total = tl.zeros((HEIGHT, FEATURES), tl.float32)
        for start in range(0, segments * rank, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            starts, present = _factor_rows(own, expert, columns, segments, rank, width, ELEMENT, ALIGNED, SHARED)
            values = load_tile(inner, inner_stride, rows, end, columns, segments * rank)
            factor = tl.load(starts + features[None, :], present & (features < width)[None, :], 0.0)
            total = tl.dot(values, factor, total, input_precision=PRECISION)
        if ADD:
            total += load_tile(outer, outer_stride, rows, end, features, width).to(tl.float32)
        store_tile(total, outer, outer_stride, rows, end, features, width)


@triton.jit(do_not_specialize=(*_VARYING, "groups"))
def _accumulate(
    ends: tl.tensor, groups: tl.tensor,
    outer: tl.tensor, outer_stride: tl.tensor, inner: tl.tensor, inner_stride: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, owners: tl.tensor,
    segments: tl.tensor, rank: tl.tensor, width: tl.tensor,
    ELEMENT: tl.constexpr, ALIGNED: tl.constexpr, SHARED: tl.constexpr, PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """factors += innerᵀ · outer, for one tile of one matrix, over all its rows in order.

    They are one group's, or for a shared matrix those of its owner's group in every expert.
    """
    matrix = tl.program_id(0)
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    total, count = tl.zeros((COLUMNS, FEATURES), tl.float32), 0
    for group in range(matrix, groups if SHARED else matrix + 1, owners):
        first, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
        count += end - first
        for start in range(first, end, HEIGHT):
            rows = start + tl.arange(0, HEIGHT)
            thin = load_tile(inner, inner_stride, rows, end, columns, segments * rank)
            wide = load_tile(outer, outer_stride, rows, end, features, width).to(thin.dtype)
            total = tl.dot(tl.trans(thin), wide, total, input_precision=PRECISION)
    if count > 0:
        own = table + matrix % owners * table_stride
        starts, present = _factor_rows(own, matrix // owners, columns, segments, rank, width, ELEMENT, ALIGNED, SHARED)
        pointers, inside = starts + features[None, :], present & (features < width)[None, :]
        tl.store(pointers, tl.load(pointers, inside, 0.0) + total, inside)
