"""Give each tensor-parallel rank the features of a site's output that its heads need.

Every projection is split evenly by rows, so adapters and checkpoints know nothing of heads. Usually each rank then has
what it needs. It has not where ranks share a key-value head or a latent, or where a checkpoint fuses projections.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.megatron.dispatch import all_to_all
from pissa_serve.actors.models.megatron.process_groups import Groups

Wanted = Callable[[int], Sequence[tuple[int, range]]]
"""For a rank, the runs of features that it needs, in order, each with the number of its projection within the site."""


class Regroup:
    def __init__(self, site: Site, wanted: Wanted, groups: Groups) -> None:
        self._tp, own = groups.tp, groups.tp.rank()
        width = sum(shard.width for shard in site.shards)
        places = [_places(site, wanted(rank)) for rank in range(self._tp.size())]
        self._in_place = all(
            torch.equal(each, torch.arange(rank * width, (rank + 1) * width)) for rank, each in enumerate(places)
        )
        if self._in_place:
            return
        to_send = [each[each // width == own] % width for each in places]
        holders, arrivals = (places[own] // width).sort(stable=True)
        self._to_each = [len(each) for each in to_send]
        self._from_each = holders.bincount(minlength=len(places)).tolist()
        self._sending = _Selection(torch.cat(to_send), width, groups.device)
        self._ordering = _Selection(arrivals.argsort(), len(arrivals), groups.device)

    def __call__(self, output: Tensor) -> Tensor:
        """[tokens, the site's columns] gives [tokens, wanted features]. Backward, the copies' gradients are summed."""
        if self._in_place:
            return output
        arrived = all_to_all(self._sending(output.T), self._to_each, self._from_each, self._tp)
        return self._ordering(arrived).T.contiguous()


def _places(site: Site, runs: Sequence[tuple[int, range]]) -> Tensor:
    """Where these features would be if all ranks' outputs stood side by side."""
    widths, places = [shard.width for shard in site.shards], []
    for part, run in runs:
        features = torch.arange(run.start, run.stop)
        places.append(features // widths[part] * sum(widths) + sum(widths[:part]) + features % widths[part])
    return torch.cat(places)


class _Selection:
    """`rows[sources]`, whose backward pass is a gather too, so that no sum needs atomics."""

    def __init__(self, sources: Tensor, rows: int, device: torch.device) -> None:
        ordered, order = sources.sort(stable=True)
        copy = torch.arange(len(sources)) - torch.searchsorted(ordered, ordered)
        copies = torch.full((rows, int(sources.bincount(minlength=1).max()) or 1), len(sources))
        copies[ordered, copy] = order
        self.sources = sources.to(device)
        self.copies = copies.to(device)
        """[rows, most copies]: where each row went, and past the end where it has fewer copies."""

    def __call__(self, rows: Tensor) -> Tensor:
        selected: Tensor = _Select.apply(rows, self)  # type: ignore[no-untyped-call]
        return selected


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, selection: _Selection) -> Tensor:
        ctx.copies = selection.copies
        return rows.index_select(0, selection.sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        padded = torch.nn.functional.pad(gradients[0], (0, 0, 0, 1))
        return padded.index_select(0, ctx.copies.flatten()).unflatten(0, ctx.copies.shape).sum(1), None
