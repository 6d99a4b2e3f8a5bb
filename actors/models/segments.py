"""Runs of consecutive items, such as the targets of each row."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Segments:
    """None is empty. The host knows where they begin, so that some can be taken without reading the device."""

    starts: NDArray[np.int64]
    """[segments + 1]"""
    sizes: Tensor
    """[segments]"""
    owners: Tensor
    """[items]: each one's segment."""

    @classmethod
    def of(cls, sizes: NDArray[np.int64], device: torch.device) -> "Segments":
        owners = np.arange(len(sizes)).repeat(sizes)
        on_device = torch.from_numpy(np.concatenate((sizes, owners))).to(device)
        return cls(np.concatenate(([0], sizes.cumsum())), *on_device.split([len(sizes), len(owners)]))

    def items(self, segments: slice) -> slice:
        return slice(int(self.starts[segments.start]), int(self.starts[segments.stop]))

    def owners_within(self, segments: slice) -> Tensor:
        """For the items of these segments, which of them each is in."""
        return self.owners[self.items(segments)].sub(segments.start)

    def sums(self, values: Tensor, segments: slice = slice(None)) -> Tensor:
        """Of these segments' items. Unlike a scatter, it adds in a fixed order on a GPU too."""
        return torch.segment_reduce(values, "sum", lengths=self.sizes[segments], unsafe=True)
