"""The sampler's two passes: filling the cache, and giving each running sample a token."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.distributed.shares import join_shares
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.head import row_chunks, score_rows
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.sampling.batches import Fill, Row, fill_tokens
from pissa_serve.actors.sampling.cache import Owners, SampleCache
from pissa_serve.actors.sampling.choosing import Choices, draw
from pissa_serve.actors.sampling.generation import Generation


@dataclass(frozen=True)
class Stepper:
    """Every rank is given all replicas' work. It computes its own replica's, and learns everyone's tokens."""

    stage: Stage
    cache: SampleCache
    owners: Owners

    @torch.no_grad()
    def prefill(self, fills: Sequence[Fill]) -> None:
        """Cache these tokens, and give fresh generations their first."""
        mine = [fill for fill in fills if fill[0].replica == self.stage.groups.place.dp]
        fresh = [generation for generation, _ in fills if generation.fresh]
        prompts, start = {}, 0
        for fill in mine:
            stop = start + len(fill_tokens(fill))
            if fill[0].fresh:
                prompts[fill[0]] = range(start, stop)
            start = stop

        hidden = self.cache.prefill(mine, self.owners).run()
        outputs = [] if hidden is None else self._read_prompts(hidden, prompts)
        for generation, sample in fills:
            generation.prompt.cached = len(generation.request.prompt)
            if sample:
                sample.held.cached = len(sample.tokens) - 1
        if fresh:
            self._take_first_tokens(fresh, outputs)

    @torch.no_grad()
    def decode(self, rows: Sequence[Row]) -> None:
        """The host does not wait for the device between the inputs' copy and the tokens' read."""
        groups = self.stage.groups
        mine = [row for row in rows if row[0].replica == groups.place.dp]
        ready = self.cache.decode(mine, self.owners)
        choices = self._choices(mine + mine[-1:] * (ready.owners.rows - len(mine))) if mine else None
        hidden = ready.run()
        outputs = [self._choose(hidden, ready.owners, choices).flatten()] if choices and hidden is not None else []
        by_replica = [[row for row in rows if row[0].replica == replica] for replica in range(groups.dp.size())]
        values = iter(self._share(outputs, [2 * len(each) for each in by_replica]))
        for generation, sample in itertools.chain(*by_replica):
            sample.held.cached += 1
            generation.take(sample, int(next(values)), next(values))

    def _read_prompts(self, hidden: Tensor, prompts: Mapping[Generation, range]) -> list[Tensor]:
        """Each sample's first token, and the prompts' log-probabilities where they are wanted, given their rows."""
        device, outputs = self.stage.groups.device, []

        def put(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long).to(device)

        if rows := [(generation, sample) for generation in prompts for sample in generation.samples]:
            last = hidden[put([prompts[generation][-1] for generation, _ in rows])]
            owners = self.owners.of_rows({generation: len(generation.samples) for generation in prompts}, device)
            outputs.append(self._choose(last, owners, self._choices(rows)).flatten())
        if scored := {g: span[:-1] for g, span in prompts.items() if g.request.prompt_logprobs}:
            earlier = hidden[put([row for span in scored.values() for row in span])]
            targets = put([token for generation in scored for token in generation.request.prompt[1:]])
            owners = self.owners.of_rows({generation: len(span) for generation, span in scored.items()}, device)
            outputs.append(score_rows(self.stage, owners, self.owners.adapt, earlier, targets)[0].double())
        return outputs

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
        for rows in row_chunks(stage, len(hidden), choosing=True):
            logits = stage.logits(hidden[rows], owners.within(rows), self.owners.adapt)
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
