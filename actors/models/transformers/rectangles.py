"""transformers takes sequences as the rows of a rectangle. Which go together, and whose adapter each row takes."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt

PADDED_SHARE = 1.25
"""A rectangle has at most so many places for each of its tokens."""


class RowsUnknownError(Exception):
    """A layer has arranged its rows so that they cannot be told apart by sequence."""


def deal_to_rectangles(lengths: Sequence[int], kind: Callable[[int], Hashable]) -> list[list[int]]:
    """The indices of each rectangle's sequences, in order. Only those of the same `kind(index)` share one."""
    rectangles: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        members, tokens = filling.get(kind(index), ([], 0))
        if not members or (len(members) + 1) * lengths[members[0]] > PADDED_SHARE * (tokens + lengths[index]):
            members, tokens = [], 0
            rectangles.append(members)
        members.append(index)
        filling[kind(index)] = members, tokens + lengths[index]
    return [sorted(members) for members in rectangles]


class Rectangle:
    def __init__(self, tokens: Tensor, owned_by: Sequence[int], owners: int, adapt: Adapt | None) -> None:
        """`tokens` is [sequences, width], sorted by owner. Padding follows a sequence, where nothing attends to it."""
        self.tokens, self.adapt = tokens, adapt
        self._counts, self._owners = Counter(owned_by), owners
        self._groups: dict[tuple[int, int], RowGroups] = {}

    def groups(self, leading: torch.Size, experts: int = 1) -> RowGroups:
        """For a layer's input with these axes before its features, which each of so many experts is given."""
        rows, sequences = leading.numel(), len(self.tokens)
        if len(self._counts) > 1 and leading[0] not in (sequences, self.tokens.numel()):
            raise RowsUnknownError
        if (rows, experts) not in self._groups:
            sizes = [self._counts[owner] * rows // sequences for owner in range(self._owners)]
            ends = RowGroups.of_sizes(sizes * experts, self.tokens.device).ends
            self._groups[rows, experts] = RowGroups(ends, self._owners, rows * experts)
        return self._groups[rows, experts]
