"""Where the keys and values of a decoding step's samples lie in the cache. No torch at import."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

BLOCK_TOKENS = 16
"""A block is so many consecutive slots of the cache."""


@dataclass(frozen=True, eq=False)
class Pages:
    """A sample sees its prompt, whose blocks it shares with its siblings, and then its own tokens in its own blocks."""

    blocks: "Tensor"
    """int32: the block numbers of all prompts and samples, end to end."""
    spans: "Tensor"
    """int32 [rows, 4]: where in `blocks` the row's prompt begins and its length in tokens, and the same for its own."""
    plans: dict[int | None, Any] = field(default_factory=dict, repr=False)
    """What a CPU works out once for all layers with the same window."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def padded_rows(rows: int) -> int:
    """One of a few sizes, less than a quarter above `rows`, so that a GPU sees the same shapes again and again."""
    step = max(8, 1 << max(0, rows.bit_length() - 3))
    return max(step, rows + -rows % step)


def slots_of(blocks: Sequence[int], tokens: int) -> list[int]:
    """The slots of the first tokens in these blocks."""
    slots: list[int] = []
    for block in blocks[: blocks_for(tokens)]:
        slots += range(block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS)
    return slots[:tokens]
