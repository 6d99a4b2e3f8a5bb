"""The examples of a run as tokens, and their order."""

import hashlib
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.training import Datum
from pissa_serve.service.commands.train.chats import fault_at, read_chats
from pissa_serve.service.commands.train.encoding import Encoder, Passage
from pissa_serve.service.commands.train.settings import DataSettings, Recipe

LINES_SHOWN = 10
Example = list[Passage]
"""What one line of a file becomes."""


@dataclass(frozen=True)
class Corpus:
    training: list[Example]
    held_out: list[Example]

    def steps_per_epoch(self, recipe: Recipe) -> int:
        return -(-len(self.training) // recipe.batch_size)

    def batches(self, recipe: Recipe, done: int) -> Iterator[list[Example]]:
        """Those left after so many steps. Each epoch has its own order, and its last batch may be smaller."""
        first_epoch, skipped = divmod(done, self.steps_per_epoch(recipe))
        for epoch in range(first_epoch, recipe.epochs):
            order = _shuffled(self.training, f"{recipe.seed} epoch {epoch}")
            for start in range(skipped * recipe.batch_size, len(order), recipe.batch_size):
                yield order[start : start + recipe.batch_size]
            skipped = 0


def read_corpus(settings: DataSettings, encoder: Encoder, max_tokens: int, seed: int) -> Corpus:
    training = _read(settings.data, settings, encoder, max_tokens)
    if settings.eval_share is None:
        return Corpus(training, _read(settings.eval_data, settings, encoder, max_tokens) if settings.eval_data else [])
    count = max(1, round(settings.eval_share * len(training)))
    if count >= len(training):
        raise InvalidRequestError(f"--eval-share leaves none of the {len(training):,} examples to train on.")
    order = _shuffled(training, f"{seed} held out")
    return Corpus(order[count:], order[:count])


def _read(path: Path, settings: DataSettings, encoder: Encoder, max_tokens: int) -> list[Example]:
    examples, overlong = [], {}
    for chat in read_chats(path, settings):
        try:
            example = encoder.encode(chat)
        except InvalidRequestError as error:
            raise fault_at(path, chat.line, error) from None
        if (length := max(len(passage.tokens) for passage in example)) > max_tokens:
            overlong[chat.line] = length
        else:
            examples.append(example)
    if overlong:
        lines = ", ".join(f"line {line} ({length:,})" for line, length in list(overlong.items())[:LINES_SHOWN])
        more = f" and {len(overlong) - LINES_SHOWN:,} more" if len(overlong) > LINES_SHOWN else ""
        share = f"{len(overlong):,} of {len(overlong) + len(examples):,} examples"
        report = f"{path}: over {max_tokens:,} tokens in {share}: {lines}{more}."
        if not (settings.skip_long and examples):
            skip = ", or leave them out with --skip-long" if examples else ""
            raise InvalidRequestError(f"{report} Nothing is ever cut. Shorten them or raise --max-tokens{skip}.")
        print(f"{report} They are left out.", file=sys.stderr)
    return examples


def _shuffled(examples: list[Example], seed: str) -> list[Example]:
    """`random()` is the one method whose results Python keeps from release to release."""
    draw = random.Random(seed)
    return sorted(examples, key=lambda _: draw.random())


def answer_tokens(examples: Iterable[Example]) -> int:
    return sum(passage.trained.count(1) for example in examples for passage in example)


def as_data(examples: Sequence[Example], weight: float) -> list[Datum]:
    return [
        Datum(
            tokens=passage.tokens[:-1].tolist(),
            targets=passage.tokens[1:].tolist(),
            weights=[weight * flag for flag in passage.trained[1:]],
        )
        for example in examples
        for passage in example
    ]


def digest(examples: Iterable[Example]) -> str:
    """Of the tokens, so that another tokenizer or template changes it and other line endings do not."""
    total = hashlib.sha256()
    for example in examples:
        total.update(repr([len(passage.tokens) for passage in example]).encode())
        for passage in example:
            total.update(passage.tokens.tobytes() + passage.trained)
    return total.hexdigest()
