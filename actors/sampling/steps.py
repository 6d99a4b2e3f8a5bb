"""The sampler's two passes: filling the cache, and giving each running sample a token."""

import itertools
from collections import defaultdict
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
from pissa_serve.actors.sampling.routes import share_routes
from pissa_serve.actors.sampling.scoring import read_row, row_size, score_chosen, score_picks


@dataclass(frozen=True)
class Stepper:
    """Every rank is given all replicas' work. It computes its own replica's, and learns everyone's tokens."""

    stage: Stage
    cache: SampleCache
    owners: Owners

    @torch.no_grad()
    def prefill(self, fills: Sequence[Fill]) -> None:
        """Cache these tokens. A prompt's last piece gives its samples their first."""
        mine = [fill for fill in fills if fill[0].replica == self.stage.groups.place.dp]
        rows, start = {}, 0
        for fill in mine:
            stop = start + len(fill_tokens(fill))
            if fill[0].fresh:
                rows[fill[0]] = range(start, stop)
            start = stop

        ready = self.cache.prefill(mine, self.owners)
        hidden, fresh = ready.run(), [generation for generation, _ in fills if generation.fresh]
        ends = [generation.piece.stop for generation, _ in fills]
        if any(generation.request.routing for generation in fresh):
            routes = share_routes(self.stage, ready.visited, [(fill[0], len(fill_tokens(fill))) for fill in fills])
            for (generation, _), routing in zip(fills, routes, strict=True):
                if generation.fresh and generation.request.routing:
                    generation.route(routing)
        self._read_targets([generation for generation in fresh if generation.piece_targets], hidden, rows)
        self._read(fresh, hidden, rows)
        for (generation, sample), end in zip(fills, ends, strict=True):
            generation.prompt.cached = end
            if sample:
                sample.held.cached = len(sample.tokens) - 1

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
        if any(generation.request.routing for generation, _ in rows):
            routes = share_routes(self.stage, ready.visited, [(generation, 1) for generation, _ in rows])
            for (generation, sample), routing in zip(rows, routes, strict=True):
                sample.routing += routing if generation.request.routing else b""
        for generation, sample in itertools.chain(*by_replica):
            sample.held.cached += 1
            generation.take(sample, *read_row(values, alternatives, generation.request.top_logprobs))

    def _first_tokens(self, hidden: Tensor, prompts: Mapping[Generation, range], alternatives: int) -> Tensor:
        """A scored row for each sample, given the prompts' rows of `hidden`."""
        rows = [(generation, sample) for generation in prompts for sample in generation.samples]
        last = hidden[self._put([prompts[generation][-1] for generation, _ in rows])]
        owners = self.owners.of_rows({g: len(g.samples) for g in prompts}, self.stage.groups.device)
        return score_picks(self.stage, last, owners, self.owners.adapt, self._choices(rows).choose, alternatives)

    def _prompt_scores(self, hidden: Tensor, pieces: Mapping[Generation, range], alternatives: int) -> Tensor:
        """A scored row for each token that these pieces predict."""
        stage, adapt, counts = self.stage, self.owners.adapt, {g: len(g.predicted) for g in pieces}
        earlier = hidden[self._put([row for generation, rows in pieces.items() for row in rows[: counts[generation]]])]
        targets = self._put([token for generation in pieces for token in generation.predicted])
        owners = self.owners.of_rows(counts, stage.groups.device)
        if alternatives:
            return score_picks(stage, earlier, owners, adapt, lambda _, rows: targets[rows], alternatives)
        logprobs = score_rows(stage, owners, adapt, earlier, targets)[0]  # which leaves the vocabulary in shares
        return torch.stack((targets.double(), logprobs.double()), 1).flatten()

    def _read_targets(
        self, asking: Sequence[Generation], hidden: Tensor | None, pieces: Mapping[Generation, range]
    ) -> None:
        """Score the chosen tokens that these pieces predict. A position's logits are computed once."""
        if not asking:
            return
        by_row: dict[int, list[int]] = defaultdict(list)
        counts = {}
        for generation in (each for each in asking if each in pieces):
            before, first = len(by_row), pieces[generation].start - generation.piece.start
            for position, token in generation.piece_targets:
                by_row[first + position - 1].append(token)
            counts[generation] = len(by_row) - before
        outputs = []
        if hidden is not None and by_row:
            owners, rows = self.owners.of_rows(counts, self.stage.groups.device), hidden[self._put(list(by_row))]
            outputs = [score_chosen(self.stage, rows, owners, self.owners.adapt, list(by_row.values()))]
        by_replica = self._by_replica(asking)
        values = iter(self._share(outputs, [sum(len(g.piece_targets) for g in each) for each in by_replica]))
        for generation in itertools.chain(*by_replica):
            generation.target_logprobs |= {target: next(values) for target in generation.piece_targets}

    def _read(self, fresh: Sequence[Generation], hidden: Tensor | None, pieces: Mapping[Generation, range]) -> None:
        """Score the prompts that want it, and give the samples of those that are complete their first token."""
        scores = {g: len(g.predicted) for g in fresh if g.scores_prompt and g.predicted}
        starting = {g: len(g.samples) for g in fresh if g.piece.stop == len(g.request.prompt)}
        of_prompts = max((generation.request.prompt_top_logprobs for generation in scores), default=0)
        of_samples = max((generation.request.top_logprobs for generation in starting), default=0)
        outputs = []
        if hidden is not None and (scored := {g: rows for g, rows in pieces.items() if g in scores}):
            outputs.append(self._prompt_scores(hidden, scored, of_prompts))
        if hidden is not None and (complete := {g: rows for g, rows in pieces.items() if g in starting}):
            outputs.append(self._first_tokens(hidden, complete, of_samples))
        by_replica = self._by_replica(fresh)
        sizes = [
            sum(scores.get(g, 0) * row_size(of_prompts) + starting.get(g, 0) * row_size(of_samples) for g in each)
            for each in by_replica
        ]
        values = iter(self._share(outputs, sizes) if any(sizes) else ())
        for generations in by_replica:
            for generation in (each for each in generations if each in scores):
                wanted = generation.request.prompt_top_logprobs
                generation.score([read_row(values, of_prompts, wanted) for _ in range(scores[generation])])
            for generation in (each for each in generations if each in starting):
                for sample in generation.samples:
                    generation.take(sample, *read_row(values, of_samples, generation.request.top_logprobs))

    def _by_replica(self, generations: Sequence[Generation]) -> list[list[Generation]]:
        return [[g for g in generations if g.replica == replica] for replica in range(self.stage.groups.dp.size())]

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
