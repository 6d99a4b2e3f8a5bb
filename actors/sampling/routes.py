"""Collects the experts that a pass's rows visited, for the requests that want their routing."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.models.routing import required, routing_shape
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.sampling.generation import Generation


def share_routes(stage: Stage, visited: Mapping[int, Tensor], spans: Sequence[tuple[Generation, int]]) -> list[bytes]:
    """The routing of each span, which is so many rows of a generation. All ranks pass the spans of all replicas.

    `visited` has this rank's layers, and in each its tensor-parallel share of its replica's rows.
    """
    place, shape = stage.groups.place, required(routing_shape(stage.architecture))
    replicas = torch.tensor([generation.replica for generation, count in spans for _ in range(count)])
    table = torch.zeros(len(replicas), shape.layers, shape.top_k, dtype=torch.int32)
    if visited:
        chosen = torch.stack(list(visited.values()), 1).cpu().int()
        rows = (replicas == place.dp).nonzero()[place.tp * len(chosen) :][: len(chosen)]
        table[rows, torch.tensor(list(visited))] = chosen[: len(rows)]  # the rest is padding
    if place.layout.ranks > 1:
        dist.all_reduce(table)
    return [part.numpy().astype(shape.dtype).tobytes() for part in table.split([count for _, count in spans])]
