"""Add several owners' low-rank products to the output of a frozen linear, each on its own rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.kernels.cpu_products import frozen_linear, is_emulated
from pissa_serve.actors.models.batch import Adapt, Run
from pissa_serve.actors.models.geometry import Shard, Site


@dataclass(frozen=True, slots=True)
class Operands:
    """An adapter at one site, ready to multiply: `y[:, output columns] += scale · (x·downᵀ) · up`, part by part."""

    down: Tensor
    """[parts × k, in]"""
    up: Tensor
    """[k, the parts' outputs side by side]"""
    columns: Sequence[tuple[slice, slice]]
    """For each part, its columns in the site's output and in `up`."""
    scale: float


class Adapter(Protocol):
    def operands(self, site: Site) -> Operands | None:
        """None where the site is not targeted."""


class TrainedAdapter(Adapter, Protocol):
    def accumulate(self, site: Site, x: Tensor, inner: Tensor, d_inner: Tensor, d_y: Tensor) -> None:
        """Add to the factors' gradients. `inner` is x·downᵀ; no gradient given includes the scale."""


Span = tuple[Adapter, Site, slice]


def adapt_with(owners: Sequence[Adapter | None]) -> Adapt:
    """None stands for the bare base. Under autograd, the adapters must be `TrainedAdapter`s."""

    def adapt(x: Tensor, y: Tensor, spans: Sequence[tuple[Site, Run]]) -> Tensor:
        work = [(owner, site, slice(run.start, run.stop)) for site, run in spans if (owner := owners[run.owner])]
        if not (torch.is_grad_enabled() and x.requires_grad):
            _add_products(x, y, _operands(work))
            return y
        result: Tensor = _AdapterProduct.apply(x, y, work)  # type: ignore[no-untyped-call]
        return result

    return adapt


def part_columns(shards: Sequence[Shard]) -> list[tuple[slice, slice]]:
    """`Operands.columns` for the targeted shards of a site."""
    columns, start = [], 0
    for shard in shards:
        width = len(shard.outputs)
        columns.append((slice(shard.first_column, shard.first_column + width), slice(start, start + width)))
        start += width
    return columns


@dataclass(frozen=True)
class WholeFactors:
    """An adapter given as whole matrices (A, B), which are fetched and cut when a pass reaches their site."""

    factors: Callable[[Projection], tuple[Tensor, Tensor] | None]
    scale: float
    device: torch.device

    def operands(self, site: Site) -> Operands | None:
        found = {shard: shard.cut(*pair) for shard in site.shards if (pair := self.factors(shard.projection))}
        if not found:
            return None
        down, up = torch.cat([a for a, _ in found.values()]), torch.cat([b for _, b in found.values()]).T
        columns = part_columns(list(found))
        # fp32, as PEFT computes whatever dtype the factors were stored in.
        return Operands(down.to(self.device, torch.float32), up.to(self.device, torch.float32), columns, self.scale)


def add_product_(target: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if is_emulated(left):
        target.add_(left.float() @ right.float(), alpha=scale)
    elif target.dtype == left.dtype:
        target.addmm_(left, right, alpha=scale)
    else:
        target.add_(left @ right, alpha=scale)


def _operands(work: Sequence[Span]) -> list[tuple[Span, Operands]]:
    return [(span, operands) for span in work if (operands := span[0].operands(span[1]))]


def _widened(tensors: Sequence[Tensor], found: Sequence[tuple[Span, Operands]]) -> list[Tensor]:
    """A 16-bit base's rows are converted once for all owners, rather than for each."""
    wide = any(operands.down.dtype == torch.float32 for _, operands in found)
    return [tensor.float() if wide else tensor for tensor in tensors]


def _add_products(x: Tensor, y: Tensor, found: Sequence[tuple[Span, Operands]]) -> list[Tensor]:
    y, inners = y.squeeze(1) if y.ndim == 3 else y, []
    x, total = _widened((x.flatten(0, -2), y), found)
    for (_, _, rows), operands in found:
        inners.append(inner := frozen_linear(x[rows].to(operands.down.dtype), operands.down))
        for part, (in_output, in_up) in zip(inner.chunk(len(operands.columns), 1), operands.columns, strict=True):
            add_product_(total[rows, in_output], part, operands.up[:, in_up], operands.scale)
    if total is not y:
        y.copy_(total)
    return inners


class _AdapterProduct(torch.autograd.Function):
    """One graph node for all owners. Gradients go straight into each owner's buffer, not through autograd leaves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, work: Sequence[Span]) -> Tensor:
        result, found = y.data, _operands(work)  # a frozen linear keeps no use for its output, so it is overwritten
        inners, ctx.work = _add_products(x, result, found), [span for span, _ in found]
        if found:
            ctx.save_for_backward(x, *inners)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (d_output,) = gradients
        if not ctx.work:
            return None, d_output, None
        (saved, *inners), found = ctx.saved_tensors, _operands(ctx.work)
        x, d_y = _widened((saved.flatten(0, -2), d_output.flatten(0, -2)), found)
        d_x = torch.zeros_like(x, memory_format=torch.contiguous_format)
        for ((adapter, site, rows), operands), inner in zip(found, inners, strict=True):
            d_rows = d_y[rows].to(inner.dtype)
            parts = [
                frozen_linear(d_rows[:, in_output], operands.up[:, in_up]) for in_output, in_up in operands.columns
            ]
            d_inner = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            add_product_(d_x[rows], d_inner, operands.down, operands.scale)
            cast(TrainedAdapter, adapter).accumulate(site, x[rows].to(inner.dtype), inner, d_inner, d_rows)
        return d_x.to(saved.dtype).view(saved.shape), d_output, None
