"""Add every owner's low-rank product to the output of a frozen linear, each on its own rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from pissa_serve.actors.kernels.cpu import grouped as on_cpu
from pissa_serve.actors.kernels.factors import Factors
from pissa_serve.actors.kernels.row_groups import RowGroups


@dataclass(frozen=True)
class FactorPairs:
    """A site's A for all its parts together, since they share their input, and each part's B.

    An A that the experts share is also the same for all parts, and is there once.
    """

    a: Factors
    b: Sequence[Factors]


@dataclass(frozen=True)
class LowRank:
    """`y[p] += scale · Σₜ x·A[p, t]ᵀ·B[p, t]ᵀ` over the terms t, for each of the parts p that lie side by side in y.

    A LoRA has one term, and PiSSA two: `B·(A−A₀) + (B−B₀)·A₀`. Either way the trained A moves only the first term's A,
    and the trained B moves every term's B, which gives their gradients.
    """

    operands: FactorPairs
    gradients: FactorPairs | None
    """With one term each. The backward pass adds to them."""
    scales: Tensor | None
    """By owner. None where all are 1."""


class _Leaves(Protocol):
    """Each row is multiplied by the factors of its own group."""

    def contract(self, rows: Tensor, factors: Factors, groups: RowGroups, scales: Tensor | None) -> Tensor:
        """scale · rows · factorsᵀ, in the factors' dtype."""

    def expand(self, inner: Tensor, factors: Factors, groups: RowGroups, output: Tensor, add: bool) -> None:
        """Add inner · factors to `output`, or else overwrite it."""

    def accumulate(self, gradients: Factors, inner: Tensor, rows: Tensor, groups: RowGroups) -> None:
        """Add innerᵀ · rows to `gradients`."""


def add_low_rank(x: Tensor, y: Tensor, product: LowRank, groups: RowGroups) -> Tensor:
    """x is [rows, …, in] and y [rows, …, out]. y is overwritten, since a frozen linear has no further use for it."""
    if not groups.rows:
        return y
    if not (torch.is_grad_enabled() and x.requires_grad):
        _forward(x, y, product, groups)
        return y
    result: Tensor = _AddLowRank.apply(x, y, product, groups)  # type: ignore[no-untyped-call]
    return result


def _leaves(tensor: Tensor) -> _Leaves:
    if not tensor.is_cuda:
        return on_cpu
    from pissa_serve.actors.kernels.gpu import grouped as on_gpu

    return on_gpu


def _as_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A GPU's kernels convert what they read. A CPU converts here, once for all products."""
    rows = tensor.flatten(1)
    return rows.contiguous() if rows.is_cuda else rows.to(dtype)


def _parts(rows: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return [rows] if len(widths) == 1 else rows.split_with_sizes(widths, 1)


def _inner_by_part(inner: Tensor, operands: FactorPairs) -> Sequence[Tensor]:
    count = len(operands.b)
    return [inner] * count if operands.a.shared else _parts(inner, [inner.shape[1] // count] * count)


def _forward(x: Tensor, y: Tensor, product: LowRank, groups: RowGroups) -> Tensor:
    """Gives scale·x·Aᵀ as [rows, parts × terms × rank]."""
    leaves, operands, output = _leaves(x), product.operands, y.view(len(y), -1)
    inner = leaves.contract(_as_rows(x, operands.a.dtype), operands.a, groups, product.scales)
    outputs = _parts(output, [b.width for b in operands.b])
    for part, b, columns in zip(_inner_by_part(inner, operands), operands.b, outputs, strict=True):
        leaves.expand(part, b, groups, columns, True)
    return inner


class _AddLowRank(torch.autograd.Function):
    """One graph node for all owners. Gradients go straight into each owner's buffer, not through autograd leaves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, product: LowRank, groups: RowGroups) -> Tensor:
        result = y.data
        ctx.save_for_backward(x, _forward(x, result, product, groups))
        ctx.product, ctx.groups = product, groups
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (d_output,), (x, inner), product, groups = gradients, ctx.saved_tensors, ctx.product, ctx.groups
        leaves, operands = _leaves(x), product.operands
        d_parts = _parts(_as_rows(d_output, inner.dtype), [b.width for b in operands.b])
        d_inners = [leaves.contract(d, b, groups, product.scales) for d, b in zip(d_parts, operands.b, strict=True)]
        if operands.a.shared:
            d_inner = sum(d_inners[1:], d_inners[0])
        else:
            d_inner = d_inners[0] if len(d_inners) == 1 else torch.cat(d_inners, 1)
        d_x = torch.empty_like(x, memory_format=torch.contiguous_format)
        leaves.expand(d_inner, operands.a, groups, d_x.view(len(x), -1), False)

        if operands.a.table.terms > 1:
            by_term = (len(x), -1, operands.a.table.terms, operands.a.rank)
            d_inner = d_inner.view(by_term)[:, :, 0].flatten(1).contiguous()
            inner = inner.view(by_term).sum(2).flatten(1)
        leaves.accumulate(product.gradients.a, d_inner, _as_rows(x, inner.dtype), groups)
        for d_b, part, d_part in zip(product.gradients.b, _inner_by_part(inner, operands), d_parts, strict=True):
            leaves.accumulate(d_b, part, d_part, groups)
        return d_x, d_output, None, None
