"""A pool's PiSSA factors: decomposed on first use, and then cut to each adapter's rank and scale."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.distributed.agreement import largest, together
from pissa_serve.actors.formats.checkpoint import Factors
from pissa_serve.actors.formats.fingerprint import check_same_weights
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.shared_fingerprint import shared_fingerprint
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.pissa.decompose import Decomposer
from pissa_serve.actors.pissa.tasks import Task, plan_tasks
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.lora import LoraSettings

BASE_RANK = 64


def solved_rank(projection: Projection, rank: int) -> int:
    """The decomposition that serves a rank: 64, or the next power of two.

    It depends on the adapter alone. Reusing a larger one that another adapter had asked for would change the last bits.
    """
    return min(max(BASE_RANK, 1 << (rank - 1).bit_length()), projection.out_features, projection.in_features)


class PissaCache:
    """Holds this rank's slices, at scale 1, in host memory."""

    def __init__(self, stage: Stage, source: ModelSource, weights: TensorReader, fingerprint: str) -> None:
        self._stage, self._source, self._weights, self._fingerprint = stage, source, weights, fingerprint
        self._shards = {p.name: s for site in stage.sites.values() for s in site.shards for p in s.projections}
        self._factors: dict[tuple[str, int], Factors] = {}
        self.solved: set[tuple[str, int]] = set()
        """The same on all ranks, whoever holds the factors."""

    def prepare(self, projections: Sequence[Projection], settings: LoraSettings) -> None:
        """Collective: decompose what is not cached yet."""
        missing = defaultdict(list)
        for projection in projections:
            if (projection.name, rank := solved_rank(projection, projection.rank_under(settings))) not in self.solved:
                missing[rank].append(projection)
        for rank, wanted in missing.items():
            self._check_files()
            self._solve(wanted, InitRequest(model=self._source.name, rank=rank))
            self._check_files()  # if it raises, the next solve replaces these factors
            self.solved.update((projection.name, rank) for projection in wanted)

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b in self._factors.values())

    def clear(self) -> None:
        """All ranks must clear together."""
        self._factors.clear()
        self.solved.clear()

    def copy_into(self, projection: Projection, scale: float, a: Tensor, b: Tensor) -> None:
        cached_a, cached_b = self._factors[projection.name, solved_rank(projection, len(a))]
        a.copy_(cached_a[: len(a)]).mul_(scale**-0.5)
        b.copy_(cached_b[:, : len(a)]).mul_(scale**-0.5)

    def _check_files(self) -> None:
        """The decomposition reads the model's files, maybe long after the pool has loaded them."""
        if largest(not together(self._source.seems_unchanged)):
            check_same_weights(self._source.name, shared_fingerprint(self._weights), self._fingerprint)

    def _solve(self, projections: Sequence[Projection], request: InitRequest) -> None:
        """Replicas share out the work, and then hand each other their slices."""
        groups = self._stage.groups
        sharded = self._stage.architecture if isinstance(self._stage.architecture, Architecture) else None
        planned = plan_tasks(projections, request, self._source, sharded, groups.place.layout)
        tasks = [task for task in planned if task.projections[0].name in self._shards]
        for task in tasks:
            if groups.place.rank in task.team:
                team = groups.tp if task.projections[0].expert is None else groups.etp
                decomposer = Decomposer(self._weights, request, team if team.size() > 1 else None, groups.device)
                for projection, (factors, _) in zip(task.projections, decomposer.stream(task), strict=True):
                    a, b = self._shards[projection.name].cut(*factors)
                    # B is kept transposed in memory, as adapters keep it.
                    self._factors[projection.name, request.rank] = a.clone().contiguous(), b.T.clone().contiguous().T
        for task in tasks:
            self._share(task, request.rank)

    def _share(self, task: Task, rank: int) -> None:
        groups, dense = self._stage.groups, task.projections[0].expert is None
        replicas, solver = (
            (groups.dp, task.team[groups.place.tp]) if dense else (groups.expert_dp, task.team[groups.place.etp])
        )
        if replicas.size() == 1:
            return
        factors: list[Tensor] = []
        for projection in task.projections:
            shard = self._shards[projection.name]
            empty = torch.empty(rank, len(shard.inputs)), torch.empty(rank, len(shard.outputs)).T
            a, b = self._factors.setdefault((projection.name, rank), empty)
            factors += a.view(-1), b.T.view(-1)
        staged = torch.cat(factors).to(groups.device)
        dist.broadcast(staged, src=solver, group=replicas)
        torch._foreach_copy_(factors, staged.cpu().split([len(factor) for factor in factors]))
