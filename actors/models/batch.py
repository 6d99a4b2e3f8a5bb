"""What one pass over the base is given: tokens end to end, how they attend, and whose adapter each row takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pissa_serve.actors.kernels.attention import attend_packed
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.geometry import Site

Adapt = Callable[[Site, Tensor, Tensor, RowGroups], Tensor]
"""Takes a site's input [rows, in] and output [rows, out], and adds each row's adapter."""


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        """All tensors are [tokens, heads, head size], already rotated."""


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    """[tokens], a multiple of the tensor-parallel size."""
    positions: Tensor
    attention: Attention
    owners: RowGroups
    """Experts see other ranks' rows, so all ranks number the owners alike, also those without rows here."""
    adapt: Adapt | None


@dataclass(frozen=True)
class PackedAttention:
    """Causal attention within each of several sequences laid end to end."""

    sequences: RowGroups

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        return attend_packed(query, key, value, self.sequences, window, scale)


def pack(
    sequences: Sequence[tuple[int, Sequence[int]]],
    *,
    owners: int,
    multiple: int,
    device: torch.device,
    adapt: Adapt | None,
) -> Batch:
    """Lay (owner, tokens) pairs end to end, then pad to a multiple. Even no sequence at all gives some rows.

    The pairs must be sorted by owner. Padding goes to the last one's, and its gradient is zero.
    """
    total = sum(len(tokens) for _, tokens in sequences)
    if padding := -total % multiple if total else multiple:
        sequences = [*sequences, (sequences[-1][0] if sequences else 0, [0] * padding)]
    lengths = [len(tokens) for _, tokens in sequences]
    ids = [token for _, tokens in sequences for token in tokens]
    positions = [position for length in lengths for position in range(length)]
    columns = torch.tensor([ids, positions]).to(device)
    rows = rows_by_owner([owner for owner, _ in sequences], lengths, owners, device)
    return Batch(columns[0], columns[1], PackedAttention(RowGroups.of_sizes(lengths, device)), rows, adapt)


def rows_by_owner(owned_by: Sequence[int], lengths: Sequence[int], owners: int, device: torch.device) -> RowGroups:
    """For consecutive pieces of these lengths."""
    assert list(owned_by) == sorted(owned_by), "rows must be sorted by their owner"
    sizes = [0] * owners
    for owner, length in zip(owned_by, lengths, strict=True):
        sizes[owner] += length
    return RowGroups.of_sizes(sizes, device)
