"""Take each token to its experts, on whichever ranks they are, and bring the results back.

Rows arrive sorted by expert and owner. They move by gathers alone, backward too, so no sum needs atomics.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.megatron.process_groups import Groups

Experts = Callable[[Tensor, RowGroups], Tensor]
"""Runs this rank's experts on rows that are sorted by group."""


def visit_experts(
    rows: Tensor, chosen: Tensor, row_owners: Tensor, owners: int, local_experts: int, groups: Groups, run: Experts
) -> Tensor:
    """`rows` [tokens, hidden] and their `chosen` experts [tokens, k] give [tokens, k, hidden]."""
    pieces, ranks = groups.etp.size(), groups.experts.size()
    per_rank = local_experts * owners
    keys = torch.add(row_owners[:, None], chosen, alpha=owners)
    if pieces > 1:  # each rank that holds a piece of the expert gets a copy of the row
        first_rank = keys // per_rank * pieces
        destinations = first_rank[:, :, None] + torch.arange(pieces, device=rows.device)
        keys = destinations * per_rank + (keys % per_rank)[:, :, None]
    sending = _Sorting(keys.flatten(), ranks * per_rank)
    sent = sending.sort(rows)
    if ranks == 1:
        results = run(sent, RowGroups(sending.ends, owners, len(sent)))
    else:
        sizes = RowGroups(sending.ends, owners, len(sent)).sizes.view(ranks, per_rank)
        results = _run_across_ranks(sent, sizes, owners, groups.experts, run)
    results = sending.unsort(results)
    return results.view(*chosen.shape, -1) if pieces == 1 else results.view(*chosen.shape, pieces, -1).sum(2)


def _run_across_ranks(sent: Tensor, sizes: Tensor, owners: int, group: dist.ProcessGroup, run: Experts) -> Tensor:
    """`sizes` [ranks, groups] counts the rows for each group of each rank."""
    received_sizes = torch.empty_like(sizes)
    dist.all_to_all_single(received_sizes, sizes, group=group)
    # The layer's only read by the host: the collective must be told how much goes where.
    to_each, from_each = torch.stack((sizes, received_sizes)).sum(2).tolist()
    received = all_to_all(sent, to_each, from_each, group)
    by_source = RowGroups(received_sizes.flatten().cumsum(0, dtype=torch.int32), sizes.shape[1], len(received))
    arriving = _Sorting(by_source.row_owners, sizes.shape[1])
    results = arriving.unsort(run(arriving.sort(received), RowGroups(arriving.ends, owners, len(received))))
    return all_to_all(results, from_each, to_each, group)


def all_to_all(rows: Tensor, to_each: list[int], from_each: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send so many rows to each rank. Gradients go the way back."""
    received: Tensor = _AllToAll.apply(rows, to_each, from_each, group)  # type: ignore[no-untyped-call]
    return received


class _Sorting:
    """The stable order of some keys, which lie below `limit`."""

    def __init__(self, keys: Tensor, limit: int) -> None:
        ordered, self._order = keys.sort(stable=True)
        self._places = torch.empty_like(self._order).scatter_(
            0, self._order, torch.arange(len(keys), device=keys.device)
        )
        self.ends = torch.searchsorted(ordered, torch.arange(limit, device=keys.device), right=True, out_int32=True)

    def sort(self, rows: Tensor) -> Tensor:
        """With several keys for each row, a row is repeated for each of them."""
        copies = len(self._order) // len(rows) if len(rows) else 1
        sources = self._order if copies == 1 else self._order // copies
        return _gather(rows, sources, self._places, copies)

    def unsort(self, rows: Tensor) -> Tensor:
        return _gather(rows, self._places, self._order, 1)


def _gather(rows: Tensor, sources: Tensor, places: Tensor, copies: int) -> Tensor:
    gathered: Tensor = _Gather.apply(rows, sources, places, copies)  # type: ignore[no-untyped-call]
    return gathered


class _Gather(torch.autograd.Function):
    """`rows[sources]`, where `places` tells where each copy of each row ends up."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.places, ctx.copies = places, copies
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        by_row = gradients[0].index_select(0, ctx.places)
        return by_row if ctx.copies == 1 else by_row.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, to_each: list[int], from_each: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = from_each, to_each, group
        received = rows.new_empty(sum(from_each), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), from_each, to_each, group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradients[0], *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]
