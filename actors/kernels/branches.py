"""Rows that form trees: sequences that begin alike have that part once, and then part ways."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Branches:
    """Each row is followed by all that descend from it. So row i sees row j if j ≤ i < ends[j]."""

    ends: Tensor
    """int32 [rows]: one past the last row that descends from each."""
    positions: Tensor
    """[rows]: each one's place in its sequences, by which a window is measured."""
