"""The columns of a pass's works as tensors in host memory."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pissa_serve.actors.models.batch import positions_in
from pissa_serve.actors.models.routing import RoutingShape
from pissa_serve.clients.schemas.columns import Columns


class TokenRows:
    """Several batches laid end to end, with a row for each token. Sequences are numbered through all of them."""

    def __init__(self, batches: Sequence[Columns]) -> None:
        self.sizes = [(owner, length) for owner, batch in enumerate(batches) for length in batch.lengths]
        """For each sequence, the number of its batch, and its tokens."""
        self._starts = list(itertools.accumulate((length for _, length in self.sizes), initial=0))
        ends = itertools.accumulate((batch.size for batch in batches), initial=0)
        self.spans = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        """Each batch's rows."""
        self.count = self._starts[-1]
        ids, inputs = np.empty((2, self.count), np.int64), np.empty((3, self.count), np.float32)
        for batch, span in zip(batches, self.spans, strict=True):
            ids[0, span], ids[1, span] = np.frombuffer(batch.tokens, "<i4"), np.frombuffer(batch.targets, "<i4")
            for row, (column, default) in enumerate(((batch.weights, 1), (batch.logprobs, 0), (batch.advantages, 0))):
                inputs[row, span] = default if column is None else np.frombuffer(column, "<f4")
        self.tokens, self.targets = torch.from_numpy(ids)
        self.loss_inputs = torch.from_numpy(inputs)
        """[3, rows]: weights, the sampling policy's log-probabilities, and advantages."""
        self._routings = [batch.routing for batch in batches]

    def replayed(self, rows: Tensor, shape: RoutingShape) -> Tensor | None:
        """[rows, layers, k], with -1 for the rows of batches without routing. None if none of them has any."""
        table = None
        for routing, span in zip(self._routings, self.spans, strict=True):
            if routing and (own := (rows >= span.start) & (rows < span.stop)).any():
                if table is None:
                    table = torch.full((len(rows), shape.layers, shape.top_k), -1, dtype=torch.int16)
                table[own] = torch.from_numpy(shape.read(routing)[rows[own].numpy() - span.start].astype(np.int16))
        return table

    def of(self, sequences: Sequence[int]) -> Tensor:
        """The rows of these sequences, in this order."""
        starts = np.array([self._starts[index] for index in sequences], np.int64)
        lengths = np.array([self.sizes[index][1] for index in sequences], np.int64)
        return torch.from_numpy(starts.repeat(lengths) + positions_in(lengths))
