"""Generate tokens for several tenants' requests in shared passes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.distributed.shares import join_shares
from pissa_serve.actors.models.adapting import adapt_with
from pissa_serve.actors.models.batch import Batch, pack, runs_of
from pissa_serve.actors.models.head import row_chunks, runs_within, score_rows
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.models.pipeline import run_forward
from pissa_serve.actors.sampling.choosing import choose_tokens, draw
from pissa_serve.actors.sampling.kv_cache import DecodeAttention, KVCache, PrefillAttention
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.sampling.stopping import StopRules
from pissa_serve.clients.errors import InvalidRequestError, PissaError
from pissa_serve.clients.schemas.sampling import Sample, SampleResult


class Generation:
    """A request under way. Every rank follows its tokens; only its replica fills the cache."""

    def __init__(self, work: SampleWork, length: int, replica: int, stops: StopRules) -> None:
        self.work, self.replica, self._length, self._stops = work, replica, length, stops
        count = work.request.num_samples
        self.cache = KVCache(count, length)
        self.samples = [Sample(tokens=[], logprobs=[], stop_reason="length") for _ in range(count)]
        self.live = list(range(count))
        """The unfinished samples, in the order of the cache's rows."""
        self.prompt_logprobs: list[float | None] | None = None
        self.outcome: SampleResult | PissaError | None = None

    def take(self, tokens: Sequence[float], logprobs: Sequence[float]) -> None:
        """One new token for each live sample."""
        request = self.work.request
        if not all(map(math.isfinite, logprobs)):
            self.outcome = InvalidRequestError("The adapter's logits are not finite.")
            return
        self.cache.length = self.cache.length + 1 if self.cache.length else len(request.prompt)
        for row in reversed(range(len(self.live))):
            sample = self.samples[self.live[row]]
            sample.tokens.append(int(tokens[row]))
            sample.logprobs.append(logprobs[row])
            if self._stops.ends(request, sample.tokens):
                self.samples[self.live[row]] = sample.model_copy(update={"stop_reason": "stop"})
                self.live[row] = self.live[-1]
                self.live.pop()
                self.cache.remove(row)
        if not self.live or self.cache.length + 1 >= self._length:
            self.outcome = SampleResult(samples=self.samples, prompt_logprobs=self.prompt_logprobs)


def advance(stage: Stage, generations: Sequence[Generation], tenants: Sequence[AdapterState | None]) -> None:
    """Add a token to every live sample. Either all the generations are new, or none is."""
    place = stage.groups.place
    prefill = generations[0].cache.length == 0
    owners = list(dict.fromkeys(tenants))
    mine = [(owners.index(t), g) for t, g in zip(tenants, generations, strict=True) if g.replica == place.dp]
    batch = _batch(stage, mine, owners, prefill)
    # For each generation its tokens, their log-probabilities and the prompt's, given by one rank and summed over all.
    scored = {
        g: len(g.work.request.prompt) - 1 if prefill and g.work.request.prompt_logprobs else 0 for g in generations
    }
    shared = torch.zeros(sum(2 * len(g.live) + scored[g] for g in generations), dtype=torch.float64)
    pieces = shared.split([size for g in generations for size in (len(g.live), len(g.live), scored[g])])
    slots = {g: pieces[3 * index : 3 * index + 3] for index, g in enumerate(generations)}

    def finish(_index: int, hidden: Tensor) -> None:
        if prefill:
            prompts = hidden.split([*(len(g.work.request.prompt) for _, g in mine), len(hidden) - _rows(mine, True)])
            for (owner, g), prompt in zip(mine, prompts, strict=False):
                if scored[g]:
                    alone = dataclasses.replace(batch, runs=runs_of([owner], [scored[g]]))
                    targets = torch.tensor(g.work.request.prompt[1:], device=hidden.device)
                    slots[g][2].copy_(score_rows(stage, alone, prompt, targets)[0])
            hidden = torch.cat(
                [hidden[:0], *(p[-1:].expand(len(g.live), -1) for (_, g), p in zip(mine, prompts, strict=False))]
            )
        _choose(stage, batch, hidden, mine, slots)

    run_forward(stage, [batch], finish)
    if place.layout.ranks > 1:
        dist.all_reduce(shared if place.tp == 0 else shared.zero_())
    for generation, (tokens, logprobs, prompt) in slots.items():
        if prefill and generation.work.request.prompt_logprobs:
            generation.prompt_logprobs = [None, *prompt.tolist()]
        generation.take(tokens.tolist(), logprobs.tolist())


def _rows(mine: Sequence[tuple[int, Generation]], prefill: bool) -> int:
    return sum(len(g.work.request.prompt) if prefill else len(g.live) for _, g in mine)


def _batch(
    stage: Stage, mine: Sequence[tuple[int, Generation]], owners: Sequence[AdapterState | None], prefill: bool
) -> Batch:
    groups = stage.groups
    batch = pack(
        [
            (owner, torch.tensor(g.work.request.prompt if prefill else [g.samples[i].tokens[-1] for i in g.live]))
            for owner, g in mine
        ],
        multiple=groups.tp.size(),
        device=groups.device,
        adapt=adapt_with(owners) if any(owners) else None,
        mixed=len(owners) > 1,
    )
    if prefill:
        prompts = [(g.cache, len(g.work.request.prompt)) for _, g in mine]
        return dataclasses.replace(batch, attention=PrefillAttention(batch.attention, prompts))
    positions = [g.cache.length for _, g in mine for _ in g.live]
    positions += [0] * (len(batch.tokens) - len(positions))
    attention = DecodeAttention([g.cache for _, g in mine])
    return dataclasses.replace(batch, positions=torch.tensor(positions, device=groups.device), attention=attention)


def _choose(
    stage: Stage,
    batch: Batch,
    hidden: Tensor,
    mine: Sequence[tuple[int, Generation]],
    slots: dict[Generation, tuple[Tensor, ...]],
) -> None:
    """`hidden` begins with one row for each live sample."""
    counts = [len(g.live) for _, g in mine]
    by_owner, by_generation = runs_of([owner for owner, _ in mine], counts), runs_of(range(len(mine)), counts)
    starts = [0, *itertools.accumulate(counts)]
    for rows in row_chunks(stage, starts[-1]):
        logits = stage.logits(hidden[rows], runs_within(by_owner, rows), batch.adapt)
        logits = join_shares(logits, stage.architecture.vocab_size, stage.groups.tp, 1)
        for start, stop, index in runs_within(by_generation, rows):
            generation, own = mine[index][1], logits[start:stop]
            live = slice(rows.start + start - starts[index], rows.start + stop - starts[index])
            draws = [draw(generation.work.seed, sample, generation.cache.length) for sample in generation.live[live]]
            tokens = choose_tokens(own, generation.work.request, own.new_tensor(draws, dtype=torch.float64))
            slots[generation][0][live] = tokens
            slots[generation][1][live] = own.gather(1, tokens[:, None])[:, 0] - own.logsumexp(1)
