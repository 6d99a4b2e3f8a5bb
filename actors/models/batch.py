"""What one pass over the base is given: tokens end to end, how they attend, and whose adapter each row takes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels.cpu_products import is_emulated
from pissa_serve.actors.models.geometry import Site

SHORT_SEQUENCE = 256
"""Up to this length, a CPU attends two to three times as fast in fp32 as in 16 bits."""


class Run(NamedTuple):
    """Consecutive rows that belong to one owner."""

    start: int
    stop: int
    owner: int


Adapt = Callable[[Tensor, Tensor, Sequence[tuple[Site, Run]]], Tensor]
"""Takes a product's input [rows, in] and output [rows, out], and adds each run's adapter at its site."""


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
    runs: Sequence[Run]
    """Covers every row. Rows of padding go to any owner, since their gradient is zero."""
    adapt: Adapt | None
    mixed: bool
    """Whether an owner other than 0 has rows on any rank. Experts see other ranks' rows, so all ranks must agree."""


@dataclass(frozen=True)
class PackedAttention:
    """Causal attention within each of several sequences laid end to end.

    No product ever spans two sequences, so a NaN in one cannot reach another through a masked score.
    """

    lengths: Sequence[int]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        equal = [(len(list(group)), length) for length, group in itertools.groupby(self.lengths)]
        sizes = [count * length for count, length in equal]
        outputs = []
        for shape, *pieces in zip(equal, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
            wide = is_emulated(query) or (query.is_cpu and shape[1] <= SHORT_SEQUENCE)
            dtype = torch.float32 if wide else query.dtype
            q, k, v = (piece.to(dtype).unflatten(0, shape).transpose(1, 2) for piece in pieces)
            mask = None
            if window is not None and window < shape[1]:
                mask = torch.ones(shape[1], shape[1], dtype=torch.bool, device=q.device).tril().triu(1 - window)
            attended = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(attended.transpose(1, 2).flatten(0, 1).to(query.dtype))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def pack(
    sequences: Sequence[tuple[int, Tensor]], *, multiple: int, device: torch.device, adapt: Adapt | None, mixed: bool
) -> Batch:
    """Lay (owner, tokens) pairs end to end, then pad to a multiple. Even no sequence at all gives some rows."""
    total = sum(len(tokens) for _, tokens in sequences)
    if padding := -total % multiple if total else multiple:
        sequences = [*sequences, (sequences[-1][0] if sequences else 0, torch.zeros(padding, dtype=torch.long))]
    lengths = [len(tokens) for _, tokens in sequences]
    return Batch(
        tokens=torch.cat([tokens for _, tokens in sequences]).to(device),
        positions=torch.cat([torch.arange(length) for length in lengths]).to(device),
        attention=PackedAttention(lengths),
        runs=runs_of([owner for owner, _ in sequences], lengths),
        adapt=adapt,
        mixed=mixed,
    )


def runs_of(owners: Sequence[int], lengths: Sequence[int], start: int = 0) -> list[Run]:
    """Runs for consecutive pieces of these lengths, with neighbours of one owner joined."""
    runs: list[Run] = []
    for owner, pieces in itertools.groupby(zip(owners, lengths, strict=True), key=lambda piece: piece[0]):
        stop = start + sum(length for _, length in pieces)
        runs.append(Run(start, stop, owner))
        start = stop
    return runs
