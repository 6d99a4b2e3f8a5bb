"""The sampler's two passes: filling the cache, and giving each running sample a token."""

import dataclasses
import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.distributed.shares import join_shares
from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, Pages, slots_of
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt, Batch, pack, rows_by_owner
from pissa_serve.actors.models.head import row_chunks, score_rows
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.models.pipeline import run_forward
from pissa_serve.actors.sampling.arena import Arena, DecodeAttention, PrefillAttention
from pissa_serve.actors.sampling.choosing import Choices, draw
from pissa_serve.actors.sampling.generation import Continuation, Generation
from pissa_serve.actors.sampling.schedule import SCRATCH_BLOCK

Row = tuple[Generation, Continuation]
Fill = tuple[Generation, Continuation | None]
"""A prompt to compute, alone or with a sample that is resuming."""

_SCRATCH_SLOT = SCRATCH_BLOCK * BLOCK_TOKENS


def fill_tokens(fill: Fill) -> list[int]:
    """A sample's newest token is left to the next decoding step."""
    generation, sample = fill
    return [*generation.request.prompt, *(sample.tokens[:-1] if sample else ())]


def padded_rows(rows: int) -> int:
    """One of a few sizes, less than a quarter above `rows`, so that a GPU sees the same shapes again and again."""
    step = max(8, 1 << max(0, rows.bit_length() - 3))
    return max(step, rows + -rows % step)


@dataclass(frozen=True)
class Stepper:
    """Passes for some generations, whose adapters are on the device. Lists of them are sorted by owner."""

    stage: Stage
    arena: Arena
    owner_of: Mapping[Generation, int]
    owners: int
    adapt: Adapt | None

    def prefill(self, fills: Sequence[Fill]) -> None:
        """Cache these tokens, and give fresh generations their first."""
        groups = self.stage.groups
        mine = [fill for fill in fills if fill[0].replica == groups.place.dp]
        sequences = [(self.owner_of[fill[0]], fill_tokens(fill)) for fill in mine]
        batch = pack(sequences, owners=self.owners, multiple=groups.tp.size(), device=groups.device, adapt=self.adapt)
        slots = [slot for fill in mine for slot in _fill_slots(fill)]
        slots += [_SCRATCH_SLOT] * (len(batch.tokens) - len(slots))
        batch = dataclasses.replace(batch, attention=PrefillAttention(self.arena, self._put(slots), batch.attention))

        starts = itertools.accumulate((len(tokens) for _, tokens in sequences), initial=0)
        prompts = {
            g: range(at, at + len(g.request.prompt)) for (g, _), at in zip(mine, starts, strict=False) if g.fresh
        }
        fresh = [generation for generation, _ in fills if generation.fresh]
        outputs = []

        def finish(_index: int, hidden: Tensor) -> None:
            if rows := [(generation, sample) for generation in prompts for sample in generation.samples]:
                last = hidden[self._put([prompts[generation][-1] for generation, _ in rows])]
                owners = self._owners([(generation, 1) for generation, _ in rows])
                outputs.append(self._choose(last, owners, self._choices(rows)).flatten())
            if scored := {g: span[:-1] for g, span in prompts.items() if g.request.prompt_logprobs}:
                earlier = hidden[self._put([row for span in scored.values() for row in span])]
                targets = self._put([token for generation in scored for token in generation.request.prompt[1:]])
                owners = self._owners([(generation, len(span)) for generation, span in scored.items()])
                outputs.append(score_rows(self.stage, owners, self.adapt, earlier, targets)[0].double())

        run_forward(self.stage, [batch], finish)
        for generation, sample in fills:
            generation.prompt.cached = len(generation.request.prompt)
            if sample:
                sample.held.cached = len(sample.tokens) - 1
        if fresh:
            self._take_first_tokens(fresh, outputs)

    def decode(self, rows: Sequence[Row]) -> None:
        """Between the inputs' copy and the tokens' read, what a GPU is sent depends only on the padded size."""
        groups = self.stage.groups
        mine = [row for row in rows if row[0].replica == groups.place.dp]
        batch, outputs = self._decode_batch(mine), []
        choices = self._choices(mine + mine[-1:] * (len(batch.tokens) - len(mine))) if mine else None

        def finish(_index: int, hidden: Tensor) -> None:
            if choices:
                outputs.append(self._choose(hidden, batch.owners, choices).flatten())

        run_forward(self.stage, [batch], finish)
        by_replica = [[row for row in rows if row[0].replica == replica] for replica in range(groups.dp.size())]
        values = iter(self._share(outputs, [2 * len(each) for each in by_replica]))
        for generation, sample in itertools.chain(*by_replica):
            sample.held.cached += 1
            generation.take(sample, int(next(values)), next(values))

    def _decode_batch(self, rows: Sequence[Row]) -> Batch:
        groups = self.stage.groups
        on_gpu = groups.device.type == "cuda"
        size = padded_rows(len(rows)) if on_gpu else max(1, len(rows))
        size += -size % groups.tp.size()
        blocks, prompt_starts = array("i", [SCRATCH_BLOCK]), {}
        inputs, spans = [], []
        for generation, sample in rows:
            if generation not in prompt_starts:
                prompt_starts[generation] = len(blocks)
                blocks += generation.prompt.blocks
            prompt, newest = len(generation.request.prompt), len(sample.tokens) - 1
            slot = sample.held.blocks[newest // BLOCK_TOKENS] * BLOCK_TOKENS + newest % BLOCK_TOKENS
            inputs.append((sample.tokens[-1], prompt + newest, slot))
            spans.append((prompt_starts[generation], prompt, len(blocks), len(sample.tokens)))
            blocks += sample.held.blocks
        padding = size - len(rows)
        inputs += [(0, 0, _SCRATCH_SLOT)] * padding
        spans += [(0, 0, 0, 1)] * padding
        if on_gpu:  # no block is listed twice, so the arena's size is always enough
            blocks.frombytes(bytes(blocks.itemsize * (self.arena.blocks - len(blocks))))
        tokens, positions, slots = self._put(list(zip(*inputs, strict=True)))
        table = torch.frombuffer(blocks, dtype=torch.int32).to(groups.device)
        pages = Pages(table, torch.tensor(spans, dtype=torch.int32).to(groups.device))
        owned_by = [self.owner_of[generation] for generation, _ in rows] or [0]
        owners = rows_by_owner(
            [*owned_by[: len(rows)], owned_by[-1]], [1] * len(rows) + [padding], self.owners, groups.device
        )
        return Batch(tokens, positions, DecodeAttention(self.arena, slots, pages), owners, self.adapt)

    def _take_first_tokens(self, fresh: Sequence[Generation], outputs: list[Tensor]) -> None:
        by_replica = [[g for g in fresh if g.replica == replica] for replica in range(self.stage.groups.dp.size())]
        scores = {g: len(g.request.prompt) - 1 for g in fresh if g.request.prompt_logprobs}
        sizes = [sum(2 * len(g.samples) + scores.get(g, 0) for g in each) for each in by_replica]
        values = iter(self._share(outputs, sizes))
        for generations in by_replica:
            for generation in generations:
                for sample in generation.samples:
                    generation.take(sample, int(next(values)), next(values))
            for generation in (each for each in generations if each in scores):
                generation.prompt_logprobs = [None, *itertools.islice(values, scores[generation])]

    def _choices(self, rows: Sequence[Row]) -> Choices:
        drawn = []
        for generation, sample in rows:
            position = len(generation.request.prompt) + len(sample.tokens) - 1 if sample.tokens else 0
            drawn.append((generation.request, draw(generation.work.seed, sample.number, position)))
        return Choices.of(drawn, self.stage.architecture.vocab_size, self.stage.groups.device)

    def _choose(self, hidden: Tensor, owners: RowGroups, choices: Choices) -> Tensor:
        """fp64 [rows, 2]: each row's token and its log-probability."""
        stage, chosen = self.stage, []
        for rows in row_chunks(stage, len(hidden)):
            logits = stage.logits(hidden[rows], owners.within(rows), self.adapt)
            logits = join_shares(logits, stage.architecture.vocab_size, stage.groups.tp, 1)
            tokens = choices.choose(logits, rows)
            logprobs = logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(1)
            chosen.append(torch.stack((tokens.double(), logprobs.double()), 1))
        return torch.cat(chosen)

    def _share(self, outputs: list[Tensor], sizes: Sequence[int]) -> list[float]:
        """Tell every rank what each replica's last stage has found, given how many numbers that is."""
        place = self.stage.groups.place
        shared = torch.zeros(sum(sizes), dtype=torch.float64)
        if outputs and place.tp == 0:
            shared.split(list(sizes))[place.dp].copy_(torch.cat(outputs)[: sizes[place.dp]])  # less any padding
        if place.layout.ranks > 1:
            dist.all_reduce(shared)
        return shared.tolist()

    def _owners(self, pieces: Sequence[tuple[Generation, int]]) -> RowGroups:
        owned_by, lengths = [self.owner_of[generation] for generation, _ in pieces], [rows for _, rows in pieces]
        return rows_by_owner(owned_by, lengths, self.owners, self.stage.groups.device)

    def _put(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.stage.groups.device)


def _fill_slots(fill: Fill) -> list[int]:
    """A resuming sample computes its prompt again only to attend to it."""
    generation, sample = fill
    prompt = len(generation.request.prompt)
    if sample is None:
        return slots_of(generation.prompt.blocks, prompt)
    return [_SCRATCH_SLOT] * prompt + slots_of(sample.held.blocks, len(sample.tokens) - 1)
