"""Which of a batch's sequences go through the base together, so that what they begin with is computed once. No torch.

The coordinator cuts a request into pieces by this, and the ranks cut a piece into micro-batches.
"""

from dataclasses import dataclass, field

import numpy as np

from pissa_serve.clients.schemas.columns import ITEM_BYTES, Columns
from pissa_serve.clients.schemas.training import Loss

WORTH_SHARING = 1 / 8
"""Of a sequence. Attention is slower where sequences branch, which a few tokens in common would not make up for."""
OVERHANG = 1 / 8
"""Of the budget. A sequence that fills a micro-batch may still take along so many rows of those that begin like it."""
MAX_TOKENS = 2**20
"""In a bundle. Tokens that share a row still each take memory for their target and their score."""


@dataclass
class Bundle:
    """Sequences that lie in one micro-batch. Each takes rows only for what follows the tokens that it shares."""

    sequences: list[int] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)
    """For each, how many of its first tokens are those of the one before it."""
    rows: int = 0
    longest: int = 0
    tokens: int = 0

    def add(self, sequence: int, length: int, shared: int) -> None:
        self.sequences.append(sequence)
        self.shared.append(shared)
        self.rows += length - shared
        self.longest = max(self.longest, length)
        self.tokens += length

    def load(self, budget: int) -> int:
        """The room that it takes of a micro-batch."""
        return min(budget, max(self.rows, self.tokens * budget // MAX_TOKENS))

    def has_room(self, lengths: list[int], shared: list[int], budget: int) -> bool:
        most_rows = max(budget, max(self.longest, *lengths) + int(OVERHANG * budget))
        return self.rows + sum(lengths) - sum(shared) <= most_rows and self.tokens + sum(lengths) <= MAX_TOKENS


def bundle(columns: Columns, loss: Loss, budget: int, branching: bool) -> list[Bundle]:
    """They depend on the batch alone. Only for a long sequence or a pair does one have more rows than `budget`."""
    starts, lengths = columns.starts, columns.lengths
    records, width = _records(columns)
    texts = [records[starts[n] * width : starts[n + 1] * width] for n in range(len(lengths))]
    units = [range(first, first + loss.together) for first in range(0, len(texts), loss.together)]
    bundles: list[Bundle] = []
    previous = b""
    for unit in sorted(units, key=lambda unit: texts[unit[0]]):  # which makes neighbours of those that begin alike
        shared = []
        for sequence in unit:
            shared.append(_shared_tokens(previous, texts[sequence], width, branching))
            previous = texts[sequence]
        if not shared[0] or not bundles[-1].has_room(lengths[unit.start : unit.stop], shared, budget):
            bundles.append(Bundle())
            shared[0] = 0
        for sequence, count in zip(unit, shared, strict=True):
            bundles[-1].add(sequence, lengths[sequence], count)
    return sorted(bundles, key=lambda each: each.sequences[0])


def _records(columns: Columns) -> tuple[bytes, int]:
    """All that decides what a token's row computes, and its bytes for each token."""
    if columns.routing is None:
        return columns.tokens, ITEM_BYTES
    parts = [np.frombuffer(column, np.uint8).reshape(columns.size, -1) for column in (columns.tokens, columns.routing)]
    return np.hstack(parts).tobytes(), ITEM_BYTES + columns.widths["routing"]


def _shared_tokens(previous: bytes, text: bytes, width: int, branching: bool) -> int:
    if text == previous:
        return len(text) // width
    least = width * max(1, int(WORTH_SHARING * len(text) / width))
    if not branching or text[:least] != previous[:least]:
        return 0
    size = min(len(text), len(previous))
    differs = np.frombuffer(text, np.uint8, size) != np.frombuffer(previous, np.uint8, size)
    return (int(differs.argmax()) if differs.any() else size) // width
