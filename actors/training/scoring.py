"""Score one micro-batch's targets, and take its losses back through the head."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from pissa_serve.actors.models.head import Slopes, score_targets
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.training.losses import Objective, slopes_of
from pissa_serve.actors.training.micro_batches import MicroBatch
from pissa_serve.clients.schemas.training import Loss


class Scorer:
    """On the last stage. Making one sends all that it needs to the device."""

    def __init__(self, stage: Stage, micro: MicroBatch, losses: Sequence[Loss], inputs: Tensor | None) -> None:
        """`losses` are by owner. `inputs` are `TokenRows.loss_inputs`, or None if there is no backward pass."""
        self._stage, self._micro = stage, micro
        self._objectives: list[Objective] | None = None
        self._whole_sequences = any(losses[owner].name in ("gspo", "dpo") for owner, _ in micro.sizes)
        if inputs is not None:
            own = inputs[:, micro.tokens].to(stage.groups.device)
            # The head meets tokens in the order of their scores. Their owners stay in the same order.
            in_heads_order = own[:, micro.merged.order] if micro.merged and not self._whole_sequences else own
            self._objectives = _objectives(losses, micro.sizes, in_heads_order)

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each token's log-probability, and in a backward pass the gradient of `hidden`."""
        slopes = None if self._objectives is None else self._slopes(self._objectives, hidden)
        scores, gradient = self._head(hidden, slopes)
        return self._micro.by_token(scores), gradient

    def _head(self, hidden: Tensor, slopes: Slopes | None) -> tuple[Tensor, Tensor | None]:
        batch, targets = self._micro.batch, self._micro.targets
        assert targets is not None
        return score_targets(self._stage, batch.owners, batch.adapt, hidden, targets, slopes)

    def _slopes(self, objectives: Sequence[Objective], hidden: Tensor) -> Slopes:
        merged = self._micro.merged
        if self._whole_sequences:  # no slope is known before all scores are, so the head runs twice
            logprobs = self._micro.by_token(self._head(hidden, None)[0])
            by_token = slopes_of(objectives, slice(0, len(logprobs)), logprobs)
            by_score = by_token if merged is None else merged.by_score.sums(by_token[merged.order])
            return lambda scores, _: by_score[scores]

        def slopes(scores: slice, logprobs: Tensor) -> Tensor:
            if merged is None:
                return slopes_of(objectives, scores, logprobs)
            tokens = merged.by_score
            by_token = slopes_of(objectives, tokens.items(scores), logprobs[tokens.owners_within(scores)])
            return tokens.sums(by_token, scores)

        return slopes


def _objectives(losses: Sequence[Loss], sizes: Sequence[tuple[int, int]], inputs: Tensor) -> list[Objective]:
    """One for each run of a micro-batch's sequences that have the same loss."""
    objectives, start = [], 0
    lengths_of = {owner: [n for _, n in run] for owner, run in itertools.groupby(sizes, lambda size: size[0])}
    for loss, owners in itertools.groupby(lengths_of, lambda owner: losses[owner]):
        lengths = [length for owner in owners for length in lengths_of[owner]]
        objectives.append(Objective.of(loss, inputs[:, start : start + sum(lengths)], lengths))
        start += sum(lengths)
    return objectives
