"""The examples of a run as tokens, and their order."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.training import Datum
from pissa_serve.service.commands.train.reading.sources import Source
from pissa_serve.service.commands.train.settings import DataSettings, Recipe
from pissa_serve.service.commands.train.tokens.encoding import Encoder
from pissa_serve.service.commands.train.tokens.intake import Encoded, Intake, take_in


@dataclass(frozen=True)
class Corpus:
    training: list[Encoded]
    held_out: list[Encoded]
    preferences: bool = False
    """Whether each example is a chosen and a rejected sequence."""

    def steps_per_epoch(self, recipe: Recipe) -> int:
        return -(-len(self.training) // recipe.batch_size)

    def batches(self, recipe: Recipe, done: int) -> Iterator[list[Encoded]]:
        """Those left after so many steps. Each epoch has its own order, and its last batch may be smaller."""
        first_epoch, skipped = divmod(done, self.steps_per_epoch(recipe))
        for epoch in range(first_epoch, recipe.epochs):
            order = _shuffled(self.training, f"{recipe.seed} epoch {epoch}")
            for start in range(skipped * recipe.batch_size, len(order), recipe.batch_size):
                yield order[start : start + recipe.batch_size]
            skipped = 0


def read_corpus(settings: DataSettings, encoder: Encoder, max_tokens: int, seed: int) -> tuple[Corpus, Intake]:
    """Also gives what became of the rows of DATA."""
    source = Source(settings.data, settings.subset, settings.split)
    intake = take_in(source, settings, encoder, max_tokens)
    training, held_out = intake.examples, []
    if settings.eval_share:
        count = max(1, round(settings.eval_share * len(training)))
        if count >= len(training):
            raise InvalidRequestError(f"--eval-share leaves none of the {len(training):,} examples to train on.")
        order = _shuffled(training, f"{seed} held out")
        training, held_out = order[count:], order[:count]
    elif settings.evaluates:
        location = settings.eval_data or settings.data
        subset = settings.subset if location == settings.data else None
        other = take_in(Source(location, subset, settings.eval_split, "--eval-split"), settings, encoder, max_tokens)
        if other.preferences != intake.preferences:
            raise InvalidRequestError("The training and the held-out data must both be preference pairs, or neither.")
        held_out = other.examples
    return Corpus(training, held_out, intake.preferences), intake


def _shuffled(examples: list[Encoded], seed: str) -> list[Encoded]:
    """`random()` is the one method whose results Python keeps from release to release."""
    draw = random.Random(seed)
    return sorted(examples, key=lambda _: draw.random())


def trained_tokens(examples: Iterable[Encoded]) -> int:
    return sum(passage.trained.count(1) for example in examples for passage in example)


def as_data(examples: Sequence[Encoded], weight: float) -> list[Datum]:
    return [
        Datum(
            tokens=passage.tokens[:-1].tolist(),
            targets=passage.tokens[1:].tolist(),
            weights=[weight * flag for flag in passage.trained[1:]],
        )
        for example in examples
        for passage in example
    ]


def digest(examples: Iterable[Encoded]) -> str:
    """Of the tokens, so that another tokenizer or template changes it and other line endings do not."""
    total = hashlib.sha256()
    for example in examples:
        total.update(repr([len(passage.tokens) for passage in example]).encode())
        for passage in example:
            total.update(passage.tokens.tobytes() + passage.trained)
    return total.hexdigest()
