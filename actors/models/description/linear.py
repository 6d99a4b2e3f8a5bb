"""One matrix product of a block."""

from collections.abc import Mapping
from dataclasses import dataclass

Vectors = dict[str, tuple[int, ...]]
"""The shapes of a block's tensors that take no adapter, by their names within the block."""


@dataclass(frozen=True)
class Linear:
    """Projections of the same input, with their outputs side by side."""

    outputs: Mapping[str, int]
    """Each projection's output features, by its name within the block."""
    inputs: int
    splits_inputs: bool = False
    """Whether tensor parallelism divides the inputs (a row-parallel layer) or else the outputs."""

    @property
    def name(self) -> str:
        return next(iter(self.outputs))
