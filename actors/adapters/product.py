"""Add several owners' low-rank products to the output of a frozen linear, each on its own rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from pissa_serve.actors.models.batch import Adapt, Run
from pissa_serve.actors.models.geometry import Shard, Site
from pissa_serve.actors.models.projection import Projection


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


def adapt_with(owners: Sequence[Adapter | None]) -> Adapt:
    """None stands for the bare base. Under autograd, the adapters must be `TrainedAdapter`s."""

    def adapt(x: Tensor, y: Tensor, spans: Sequence[tuple[Site, Run]]) -> Tensor:
        work = [(owner, site, slice(run.start, run.stop)) for site, run in spans if (owner := owners[run.owner])]
        if not (torch.is_grad_enabled() and x.requires_grad):
            _add_products(x, y, work)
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
    if target.dtype == left.dtype:
        target.addmm_(left, right, alpha=scale)
    else:
        target.add_(left @ right, alpha=scale)


def _add_products(x: Tensor, y: Tensor, work: Sequence[tuple[Adapter, Site, slice]]) -> list[Tensor | None]:
    x, y = x.flatten(0, -2), y.squeeze(1) if y.ndim == 3 else y
    inners: list[Tensor | None] = []
    for adapter, site, rows in work:
        if (operands := adapter.operands(site)) is None:
            inners.append(None)
            continue
        inner = x[rows].to(operands.down.dtype) @ operands.down.T
        for part, (in_output, in_up) in zip(inner.split(len(operands.up), 1), operands.columns, strict=True):
            add_product_(y[rows, in_output], part, operands.up[:, in_up], operands.scale)
        inners.append(inner)
    return inners


class _AdapterProduct(torch.autograd.Function):
    """One graph node for all owners. Gradients go straight into each owner's buffer, not through autograd leaves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, work: Sequence[tuple[TrainedAdapter, Site, slice]]) -> Tensor:
        result = y.data  # a frozen linear keeps no use for its output, so it is overwritten unseen
        inners = _add_products(x, result, work)
        ctx.work = [item for item, inner in zip(work, inners, strict=True) if inner is not None]
        if ctx.work:
            ctx.save_for_backward(x, *(inner for inner in inners if inner is not None))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (d_output,) = gradients
        if not ctx.work:
            return None, d_output, None
        saved, *inners = ctx.saved_tensors
        x, d_y = saved.flatten(0, -2), d_output.flatten(0, -2)
        d_x = torch.zeros_like(x, memory_format=torch.contiguous_format)
        for (adapter, site, rows), inner in zip(ctx.work, inners, strict=True):
            operands = adapter.operands(site)
            d_rows = d_y[rows].to(inner.dtype)
            parts = [d_rows[:, in_output] @ operands.up[:, in_up].T for in_output, in_up in operands.columns]
            d_inner = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            add_product_(d_x[rows], d_inner, operands.down, operands.scale)
            adapter.accumulate(site, x[rows].to(inner.dtype), inner, d_inner, d_rows)
        return d_x.view(saved.shape), d_output, None
