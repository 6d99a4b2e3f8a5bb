"""The cache of a model that transformers runs: the model's own, one for each cohort of samples that step together."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.kernels.pages import blocks_for
from pissa_serve.actors.models.batch import rows_by_owner
from pissa_serve.actors.models.transformers import caches
from pissa_serve.actors.models.transformers.rectangles import Rectangle, deal_to_rectangles
from pissa_serve.actors.models.transformers.stage import WholeStage
from pissa_serve.actors.sampling.batches import Fill, Row, fill_tokens
from pissa_serve.actors.sampling.cache import Owners, ReadyPass
from pissa_serve.actors.sampling.generation import Continuation, Generation
from pissa_serve.actors.sampling.reserving import ReservingSchedule
from pissa_serve.actors.sampling.reuse import Reuse

LENGTH_STEP = 64
"""Lengths are compared as if they were so much longer, so that short samples step together."""


@dataclass(eq=False)
class _Cohort:
    samples: list[Continuation]
    past: caches.Past


class CohortCache:
    """A sample without a cache that fits it is computed from its first token. That serves late starters, changed rotary
    frequencies and models whose cache failed its trial alike."""

    def __init__(self, stage: WholeStage, cache_tokens: int) -> None:
        self._stage, self.capacity = stage, blocks_for(cache_tokens)
        self.reuse: Reuse | None = None
        self._homes: dict[Continuation, tuple[_Cohort, int]] = {}
        """Each cached sample's cohort, and its row there."""

    def reset(self) -> None:
        self._homes.clear()

    def new_schedule(self, replica: int, capacity: int, max_rows: int) -> ReservingSchedule:
        return ReservingSchedule(capacity, max_rows, self._blocks_of_sample)

    def most_blocks(self, generation: Generation) -> int:
        return len(generation.samples) * self._blocks_of_sample(generation)

    def prefill(self, fills: Sequence[Fill], owners: Owners) -> ReadyPass:
        lengths = [len(fill_tokens(fill)) for fill in fills]
        return self._ready(fills, lengths, owners, functools.partial(self._prefill, fills, owners))

    def decode(self, rows: Sequence[Row], owners: Owners) -> ReadyPass:
        return self._ready(rows, [1] * len(rows), owners, functools.partial(self._decode, rows, owners))

    def _blocks_of_sample(self, generation: Generation) -> int:
        return blocks_for(self._stage.cache_tokens_for(len(generation.request.prompt) + generation.max_tokens))

    def _ready(
        self, fills: Sequence[Fill], lengths: Sequence[int], owners: Owners, run: Callable[[], Tensor]
    ) -> ReadyPass:
        self._drop_ended()
        owned_by = [owners.numbers[generation] for generation, _ in fills]
        groups = rows_by_owner(owned_by, lengths, owners.count, self._stage.groups.device)
        return ReadyPass(groups, run if fills else lambda: None)

    def _drop_ended(self) -> None:
        """Their rows go when the others of their cohort next step."""
        self._homes = {sample: home for sample, home in self._homes.items() if sample.held.blocks}

    def _prefill(self, fills: Sequence[Fill], owners: Owners) -> Tensor:
        pieces = []
        for generation, sample in fills:
            samples = [sample] if sample else generation.running
            pieces.append(self._compute(fill_tokens((generation, sample)), generation, samples, owners))
        return torch.cat(pieces)

    def _compute(
        self, tokens: list[int], generation: Generation, samples: list[Continuation], owners: Owners
    ) -> Tensor:
        """One sequence's hidden states. The samples go on from its end."""
        rectangle, runner = self._rectangle([tokens], [generation], owners), self._stage.runner
        if not self._stage.abilities.caches:
            return runner.hidden(rectangle)[0][0]
        hidden, past = caches.start(runner, rectangle)
        cohort = _Cohort([], past)  # its one row is copied for each sample at their first step
        self._homes |= dict.fromkeys(samples, (cohort, 0))
        return hidden[0]

    def _decode(self, rows: Sequence[Row], owners: Owners) -> Tensor:
        stage, scaling = self._stage, self._stage.runner.scaling
        lengths = [len(generation.request.prompt) + len(sample.tokens) for generation, sample in rows]
        cached, pieces, order = [], [], []
        for index, (generation, sample) in enumerate(rows):
            if sample in self._homes and scaling.of(lengths[index]) == scaling.of(lengths[index] - 1):
                cached.append(index)
                continue
            hidden = self._compute([*generation.request.prompt, *sample.tokens], generation, [sample], owners)
            pieces.append(hidden[-1:].clone())
            order.append(index)

        def kind(member: int) -> Hashable:
            generation, sample = rows[cached[member]]
            home = None if stage.abilities.joins else self._homes[sample][0]
            return stage.kind(lengths[cached[member]], owners.numbers[generation]), home

        for members in deal_to_rectangles([lengths[index] + LENGTH_STEP for index in cached], kind):
            indices = [cached[member] for member in members]
            generations, samples = zip(*(rows[index] for index in indices), strict=True)
            rectangle = self._rectangle([sample.tokens[-1:] for sample in samples], generations, owners)
            pieces.append(caches.advance(stage.runner, self._gather(list(samples)), rectangle))
            order += indices
        return torch.cat(pieces)[torch.tensor(order).argsort().to(stage.groups.device)]

    def _gather(self, samples: list[Continuation]) -> caches.Past:
        """Make these samples a cohort, in this order. Mostly they are one already."""
        cohort, device = self._homes[samples[0]][0], self._stage.groups.device
        if cohort.samples == samples and all(self._homes[sample][0] is cohort for sample in samples):
            return cohort.past
        by_home: dict[_Cohort, list[Continuation]] = defaultdict(list)
        for sample in samples:
            by_home[self._homes[sample][0]].append(sample)
        parts = [home.past.rows([self._homes[each][1] for each in own], device) for home, own in by_home.items()]
        row_of = {sample: row for row, sample in enumerate(each for own in by_home.values() for each in own)}
        for sample in samples:
            del self._homes[sample]
        del cohort, by_home
        past = caches.join(parts) if self._stage.abilities.joins else parts[0]
        del parts
        if list(row_of) != samples:
            past = past.rows([row_of[sample] for sample in samples], device)
        cohort = _Cohort(samples, past)
        self._homes |= {sample: (cohort, row) for row, sample in enumerate(samples)}
        return past

    def _rectangle(self, tokens: list[list[int]], generations: Sequence[Generation], owners: Owners) -> Rectangle:
        owned_by = [owners.numbers[generation] for generation in generations]
        return Rectangle(torch.tensor(tokens).to(self._stage.groups.device), owned_by, owners.count, owners.adapt)
