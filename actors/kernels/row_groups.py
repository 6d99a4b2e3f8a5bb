"""Which consecutive rows belong together, as a tensor that stays on the device."""

import functools
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor


class RowGroups:
    """Rows sorted by expert and, within an expert, by owner. A dense layer has one expert. Any group may be empty.

    What is derived from `ends` has a shape that the host knows, so nothing here reads the device.
    """

    def __init__(self, ends: Tensor, owners: int, rows: int) -> None:
        self.ends = ends
        """int32 [experts × owners]: one past each group's last row."""
        self.owners, self.rows = owners, rows
        self._blocks: dict[int, Tensor] = {}

    @classmethod
    def of_sizes(cls, sizes: Iterable[int], device: torch.device) -> "RowGroups":
        """One expert, with so many rows for each owner."""
        ends = list(itertools.accumulate(sizes))
        return cls(torch.tensor(ends, dtype=torch.int32).to(device), len(ends), ends[-1])

    def within(self, rows: slice) -> "RowGroups":
        """The groups of these rows alone, counted from their start."""
        count = rows.stop - rows.start
        if count == self.rows:
            return self
        return RowGroups((self.ends - rows.start).clamp_(0, count), self.owners, count)

    @functools.cached_property
    def by_expert(self) -> "RowGroups":
        """The same rows, whoever owns them."""
        return RowGroups(self.ends[self.owners - 1 :: self.owners].clone(), 1, self.rows)

    @functools.cached_property
    def sizes(self) -> Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    @functools.cached_property
    def row_owners(self) -> Tensor:
        """[rows]"""
        return self._row_groups % self.owners

    @functools.cached_property
    def row_experts(self) -> Tensor:
        """[rows]"""
        return self._row_groups // self.owners

    @functools.cached_property
    def _row_groups(self) -> Tensor:
        rows = torch.arange(self.rows, dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True)

    @functools.cached_property
    def owners_with_rows(self) -> list[int]:
        """For CPUs, where reading a tensor costs nothing."""
        totals = self.sizes.view(-1, self.owners).sum(0).tolist()
        return [owner for owner, total in enumerate(totals) if total]

    def blocks(self, height: int) -> Tensor:
        """Cut each group into blocks of up to `height` rows: int32 [blocks, 4].

        Each is (group, the block's first row, the group's first row, the group's end). There are as many as any
        grouping of these rows could need. The spare ones begin at or after their group's end.
        """
        if height not in self._blocks:
            groups = len(self.ends)
            counts = (self.sizes + (height - 1)) // height
            block_ends = counts.cumsum(0)
            block = torch.arange(self.rows // height + min(groups, self.rows), device=self.ends.device)
            group = torch.searchsorted(block_ends, block, right=True).clamp_(max=groups - 1)
            start = (self.ends - self.sizes)[group]
            first = start + (block - (block_ends - counts)[group]) * height
            self._blocks[height] = torch.stack((group, first, start, self.ends[group]), 1).int()
        return self._blocks[height]
