"""The triplets of a whole call, filled in as its matrices are solved."""

import torch

from pissa_serve.actors.svd.triplets import Triplets


class Results:
    def __init__(self, batch: int, height: int, n: int, rank: int) -> None:
        shapes = (height, rank), (rank,), (n, rank), (), ()
        self._fields = [torch.empty(batch, *shape, dtype=torch.float32, device="cpu") for shape in shapes]
        self._routes = [""] * batch

    def put(self, indices: list[int], found: Triplets) -> None:
        """A later answer for a matrix replaces an earlier one."""
        where = torch.tensor(indices, device="cpu")
        for field, values in zip(self._fields, (found.u, found.s, found.v, found.energy, found.error), strict=True):
            field.index_copy_(0, where, values)
        for index, route in zip(indices, found.routes, strict=True):
            self._routes[index] = route

    def triplets(self) -> Triplets:
        u, s, v, energy, error = self._fields
        return Triplets(u, s, v, energy, error, tuple(self._routes))
