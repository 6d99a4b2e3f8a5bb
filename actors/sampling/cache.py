"""What the sampler asks of a cache, whichever kind of stage fills it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt, rows_by_owner
from pissa_serve.actors.sampling.batches import Fill, Row
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.reuse import Reuse


@dataclass(frozen=True)
class Owners:
    """The adapters on the device, numbered. Lists of their generations must be sorted by that number."""

    numbers: Mapping[Generation, int]
    count: int
    adapt: Adapt | None

    def of_rows(self, rows: Mapping[Generation, int], device: torch.device) -> RowGroups:
        """For so many rows of each generation."""
        return rows_by_owner([self.numbers[generation] for generation in rows], list(rows.values()), self.count, device)


@dataclass(frozen=True)
class ReadyPass:
    """A pass whose inputs are on the device."""

    owners: RowGroups
    """Of its rows, which may end in padding."""
    run: Callable[[], Tensor | None]
    """Gives the rows' final hidden states on the last stage."""
    visited: Mapping[int, Tensor] = field(default_factory=dict)
    """Once it has run: see `Batch.visited`."""


class Scheduler(Protocol):
    """Says which samples run, by giving them blocks. `Schedule` documents the members."""

    capacity: int
    generations: list[Generation]

    def start(self) -> None: ...

    def grow(self, generation: Generation) -> None: ...

    def release(self, generation: Generation) -> None: ...


class SampleCache(Protocol):
    """Every rank schedules for all replicas, and runs the passes of its own."""

    capacity: int
    """Each replica's blocks."""
    reuse: Reuse | None
    """None: a prompt cannot go on from cached tokens, so each is computed whole, in one pass."""

    def reset(self) -> None:
        """Called before the first request, and whenever none is left."""

    def new_schedule(self, replica: int, capacity: int, max_rows: int) -> Scheduler: ...

    def most_blocks(self, generation: Generation) -> int:
        """What it would hold if all its samples ran to their full length together."""

    def prefill(self, fills: Sequence[Fill], owners: Owners) -> ReadyPass:
        """With a row for each token."""

    def decode(self, rows: Sequence[Row], owners: Owners) -> ReadyPass:
        """With a row for each sample's newest token."""
