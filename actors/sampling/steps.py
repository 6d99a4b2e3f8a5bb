"""The sampler's two passes: filling the cache, and giving each running sample a token."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.models.head import score_rows
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.sampling.batches import Fill, Row, fill_tokens
from pissa_serve.actors.sampling.cache import Owners, SampleCache
from pissa_serve.actors.sampling.choosing import Choices, draw
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.scoring import read_row, row_size, score_picks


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
        for generation, sample in fills:
            generation.prompt.cached = len(generation.request.prompt)
            if sample:
                sample.held.cached = len(sample.tokens) - 1
        if fresh:
            self._begin(fresh, hidden, prompts)

    @torch.no_grad()
    def decode(self, rows: Sequence[Row]) -> None:
        """The host does not wait for the device between the inputs' copy and the tokens' read."""
        groups = self.stage.groups
        mine = [row for row in rows if row[0].replica == groups.place.dp]
        ready = self.cache.decode(mine, self.owners)
        choices = self._choices(mine + mine[-1:] * (ready.owners.rows - len(mine))) if mine else None
        alternatives = max(generation.request.top_logprobs for generation, _ in rows)
        hidden, outputs = ready.run(), []
        if choices and hidden is not None:
            outputs = [score_picks(self.stage, hidden, ready.owners, self.owners.adapt, choices.choose, alternatives)]
        by_replica = [[row for row in rows if row[0].replica == replica] for replica in range(groups.dp.size())]
        values = iter(self._share(outputs, [row_size(alternatives) * len(each) for each in by_replica]))
        for generation, sample in itertools.chain(*by_replica):
            sample.held.cached += 1
            generation.take(sample, *read_row(values, alternatives, generation.request.top_logprobs))

    def _first_tokens(self, hidden: Tensor, prompts: Mapping[Generation, range], alternatives: int) -> Tensor:
        """A scored row for each sample, given the prompts' rows of `hidden`."""
        rows = [(generation, sample) for generation in prompts for sample in generation.samples]
        last = hidden[self._put([prompts[generation][-1] for generation, _ in rows])]
        owners = self.owners.of_rows({g: len(g.samples) for g in prompts}, self.stage.groups.device)
        return score_picks(self.stage, last, owners, self.owners.adapt, self._choices(rows).choose, alternatives)

    def _prompt_scores(self, hidden: Tensor, prompts: Mapping[Generation, range], alternatives: int) -> Tensor:
        """A scored row for each of their tokens but the first."""
        stage, adapt = self.stage, self.owners.adapt
        earlier = hidden[self._put([row for span in prompts.values() for row in span[:-1]])]
        targets = self._put([token for generation in prompts for token in generation.request.prompt[1:]])
        owners = self.owners.of_rows({g: len(span) - 1 for g, span in prompts.items()}, stage.groups.device)
        if alternatives and len(targets):
            return score_picks(stage, earlier, owners, adapt, lambda _, rows: targets[rows], alternatives)
        logprobs = score_rows(stage, owners, adapt, earlier, targets)[0]  # which leaves the vocabulary in shares
        return torch.stack((targets.double(), logprobs.double()), 1).flatten()

    def _begin(self, fresh: Sequence[Generation], hidden: Tensor | None, prompts: Mapping[Generation, range]) -> None:
        """Give each sample its first token, and the prompts their log-probabilities where they are wanted."""
        of_samples = max(generation.request.top_logprobs for generation in fresh)
        of_prompts = max(generation.request.prompt_top_logprobs for generation in fresh)
        scores = {g: len(g.request.prompt) - 1 for g in fresh if g.scores_prompt}
        outputs = []
        if hidden is not None and prompts:
            outputs.append(self._first_tokens(hidden, prompts, of_samples))
            if scored := {generation: span for generation, span in prompts.items() if generation in scores}:
                outputs.append(self._prompt_scores(hidden, scored, of_prompts))
        by_replica = [[g for g in fresh if g.replica == replica] for replica in range(self.stage.groups.dp.size())]
        sizes = [
            sum(len(g.samples) * row_size(of_samples) + scores.get(g, 0) * row_size(of_prompts) for g in each)
            for each in by_replica
        ]
        values = iter(self._share(outputs, sizes))
        for generations in by_replica:
            for generation in generations:
                for sample in generation.samples:
                    generation.take(sample, *read_row(values, of_samples, generation.request.top_logprobs))
            for generation in (each for each in generations if each in scores):
                for _ in range(scores[generation]):
                    generation.score(*read_row(values, of_prompts, generation.request.prompt_top_logprobs)[1:])

    def _choices(self, rows: Sequence[Row]) -> Choices:
        drawn = []
        for generation, sample in rows:
            position = len(generation.request.prompt) + len(sample.tokens) - 1 if sample.tokens else 0
            drawn.append((generation.request, draw(generation.work.seed, sample.number, position)))
        return Choices.of(drawn, self.stage.architecture.vocab_size, self.stage.groups.device)

    def _put(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.stage.groups.device)

    def _share(self, outputs: list[Tensor], sizes: Sequence[int]) -> list[float]:
        """Tell every rank what each replica's last stage has found, given how many numbers that is."""
        place = self.stage.groups.place
        shared = torch.zeros(sum(sizes), dtype=torch.float64)
        if outputs and place.tp == 0:
            shared.split(list(sizes))[place.dp].copy_(torch.cat(outputs)[: sizes[place.dp]])  # less any padding
        if place.layout.ranks > 1:
            dist.all_reduce(shared)
        return shared.tolist()
