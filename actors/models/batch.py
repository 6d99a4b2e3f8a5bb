"""What one pass over the base is given: tokens end to end, how they attend, and whose adapter each row takes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pissa_serve.actors.kernels.attention import attend_packed
from pissa_serve.actors.kernels.branches import Branches
from pissa_serve.actors.kernels.convolution import convolve_packed
from pissa_serve.actors.kernels.delta_rule import Chunks, DeltaTokens, delta_rule
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.geometry import Site

Adapt = Callable[[Site, Tensor, Tensor, RowGroups], Tensor]
"""Takes a site's input [rows, in] and output [rows, out], and adds each row's adapter."""


class Scoring(NamedTuple):
    """See `attend_packed`."""

    window: int | None
    scale: float
    sinks: Tensor | None = None


class Context(Protocol):
    """How a pass's tokens see earlier ones, which may be in the same pass or in a cache."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scoring: Scoring) -> Tensor:
        """All tensors are [tokens, heads, head size], already rotated."""

    def convolve(self, rows: Tensor, taps: Tensor, layer: int) -> Tensor:
        """See `convolve_packed`."""

    def delta_rule(self, tokens: DeltaTokens, layer: int) -> Tensor: ...


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    """[tokens], a multiple of the tensor-parallel size."""
    positions: Tensor
    attention: Context
    owners: RowGroups
    """Experts see other ranks' rows, so all ranks number the owners alike, also those without rows here."""
    adapt: Adapt | None
    replayed: Tensor | None = None
    """[this rank's share of the tokens, layers, k]: the experts to visit, or -1 where the router is to choose."""
    visited: dict[int, Tensor] | None = None
    """If given, each layer with experts leaves its choice here: [this rank's share of the tokens, k]."""


@dataclass(frozen=True)
class PackedAttention:
    """Several sequences laid end to end, each of which sees only itself. With `branches`, each is a tree."""

    sequences: RowGroups
    positions: Tensor
    branches: Branches | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scoring: Scoring) -> Tensor:
        return attend_packed(query, key, value, self.sequences, *scoring, self.branches)

    def convolve(self, rows: Tensor, taps: Tensor, layer: int) -> Tensor:
        return convolve_packed(rows, taps, self.positions)

    def delta_rule(self, tokens: DeltaTokens, layer: int) -> Tensor:
        return delta_rule(tokens, self.chunks)

    @functools.cached_property
    def chunks(self) -> Chunks:
        return Chunks(self.sequences, self.positions)


class Tree(NamedTuple):
    """`Branches`, in host memory."""

    positions: NDArray[np.int64]
    ends: NDArray[np.int64]


def pack(
    sequences: Sequence[tuple[int, Sequence[int]]],
    *,
    owners: int,
    multiple: int,
    device: torch.device,
    adapt: Adapt | None,
) -> Batch:
    """`pack_column`, for (owner, tokens) pairs."""
    column = np.concatenate([np.zeros(0, np.int64), *(np.asarray(tokens, np.int64) for _, tokens in sequences)])
    sizes = [(owner, len(tokens)) for owner, tokens in sequences]
    return pack_column(torch.from_numpy(column), sizes, owners=owners, multiple=multiple, device=device, adapt=adapt)


def pack_column(
    tokens: Tensor,
    sizes: Sequence[tuple[int, int]],
    *,
    owners: int,
    multiple: int,
    device: torch.device,
    adapt: Adapt | None,
    tree: Tree | None = None,
) -> Batch:
    """Pad sequences that lie end to end in host memory to a multiple. Even no sequence at all gives some rows.

    `sizes` has each one's (owner, tokens), sorted by owner. Padding goes to the last one's, and its gradient is zero.
    """
    total = len(tokens)
    if padding := -total % multiple if total else multiple:
        sizes = [*sizes, (sizes[-1][0] if sizes else 0, padding)]
    lengths = [length for _, length in sizes]
    columns = np.zeros((2, total + padding), np.int64)
    columns[0, :total], columns[1] = tokens.numpy(), positions_in(np.array(lengths, np.int64))
    if tree:
        columns[1, :total] = tree.positions
    ids, positions = torch.from_numpy(columns).to(device)
    branches = None
    if tree:
        ends = np.concatenate((tree.ends, np.full(padding, total + padding))).astype(np.int32)
        branches = Branches(torch.from_numpy(ends).to(device), positions)
    rows = rows_by_owner([owner for owner, _ in sizes], lengths, owners, device)
    return Batch(ids, positions, PackedAttention(RowGroups.of_sizes(lengths, device), positions, branches), rows, adapt)


def positions_in(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each token's place within its sequence."""
    starts: NDArray[np.int64] = (lengths.cumsum() - lengths).repeat(lengths)
    return np.arange(len(starts), dtype=np.int64) - starts


def rows_by_owner(owned_by: Sequence[int], lengths: Sequence[int], owners: int, device: torch.device) -> RowGroups:
    """For consecutive pieces of these lengths."""
    assert list(owned_by) == sorted(owned_by), "rows must be sorted by their owner"
    sizes = [0] * owners
    for owner, length in zip(owned_by, lengths, strict=True):
        sizes[owner] += length
    return RowGroups.of_sizes(sizes, device)
