"""A pool's singular factors: decomposed on first use, and then cut to each adapter's rank."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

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
Start = Literal["pissa", "orthonormal"]


def solved_rank(projection: Projection, rank: int) -> int:
    """The decomposition that serves a rank: 64, or the next power of two.

    It depends on the adapter alone. Reusing a larger one that another adapter had asked for would change the last bits.
    """
    return min(max(BASE_RANK, 1 << (rank - 1).bit_length()), projection.out_features, projection.in_features)


class _Key(NamedTuple):
    """All that decides one factor."""

    owner: str
    factor: str
    init: Start
    rank: int
    stacked: frozenset[str]
    """The targets that were decomposed as one stack, if any."""


_Keys = Mapping[str, tuple[_Key, _Key]]
"""Those of A and B, by projection."""


def _keys(projections: Sequence[Projection], settings: LoraSettings, init: Start) -> _Keys:
    stacks: dict[str | None, set[str]] = defaultdict(set)
    for p in projections:
        if stack := p.stack_under(settings):
            stacks[stack].add(p.target)
    keys = {}
    for p in projections:
        solved = init, solved_rank(p, p.rank_under(settings)), frozenset(stacks[p.stack_under(settings)])
        owner_of_a, owner_of_b = p.factor_owners(settings)
        keys[p.name] = _Key(owner_of_a, "A", *solved), _Key(owner_of_b, "B", *solved)
    return keys


class PissaCache:
    """Holds this rank's slices, at scale 1, in host memory. B is kept transposed, as adapters keep it."""

    def __init__(self, stage: Stage, source: ModelSource, weights: TensorReader, fingerprint: str) -> None:
        self._stage, self._source, self._weights, self._fingerprint = stage, source, weights, fingerprint
        self._shards = {p.name: s for site in stage.sites.values() for s in site.shards for p in s.projections}
        self._factors: dict[_Key, Tensor] = {}
        self._solved: set[tuple[_Key, _Key]] = set()
        """The same on all ranks, whoever holds the factors."""

    def prepare(
        self, projections: Sequence[Projection], settings: LoraSettings, init: Start
    ) -> Callable[[Projection], Factors]:
        """Collective: decompose what is not cached yet. Gives a way to this rank's slices, at scale 1."""
        keys, missing = _keys(projections, settings, init), defaultdict(list)
        for projection in projections:
            if keys[projection.name] not in self._solved:
                missing[keys[projection.name][0].rank].append(projection)
        for rank, wanted in missing.items():
            request = InitRequest(model=self._source.name, rank=rank, init=init, expert_sharing=settings.expert_sharing)
            self._check_files()
            self._solve(wanted, request, keys)
            self._check_files()  # if it raises, the next solve replaces these factors
            self._solved.update(keys[projection.name] for projection in wanted)

        def factors(projection: Projection) -> Factors:
            a, b = (self._factors[key][: projection.rank_under(settings)] for key in keys[projection.name])
            return a, b.T

        return factors

    @property
    def nbytes(self) -> int:
        return sum(factor.nbytes for factor in self._factors.values())

    def clear(self) -> None:
        """All ranks must clear together."""
        self._factors.clear()
        self._solved.clear()

    def _check_files(self) -> None:
        """The decomposition reads the model's files, maybe long after the pool has loaded them."""
        if largest(not together(self._source.seems_unchanged)):
            check_same_weights(self._source.name, shared_fingerprint(self._weights), self._fingerprint)

    def _solve(self, projections: Sequence[Projection], request: InitRequest, keys: _Keys) -> None:
        """Replicas share out the work, and then hand each other their slices."""
        groups = self._stage.groups
        sharded = self._stage.architecture if isinstance(self._stage.architecture, Architecture) else None
        planned = plan_tasks(projections, request, self._source, sharded, groups.place.layout)
        tasks = [task for task in planned if any(p.name in self._shards for p in task.projections)]
        for task in tasks:
            if groups.place.rank in task.team:
                team = getattr(groups, task.group) if len(task.team) > 1 else None
                solved = Decomposer(self._weights, request, team, groups.device).stream(task)
                for projection, (factors, _) in zip(task.projections, solved, strict=True):
                    if shard := self._shards.get(projection.name):  # a stack has other ranks' experts too
                        a, b = shard.cut(*factors)
                        for key, factor in zip(keys[projection.name], (a, b.T), strict=True):
                            self._factors[key] = factor.clone(memory_format=torch.contiguous_format)
        for task in tasks:
            self._share(task, keys)

    def _share(self, task: Task, keys: _Keys) -> None:
        groups = self._stage.groups
        replicas = groups.dp if task.group == "tp" else groups.expert_dp
        if replicas.size() == 1:
            return
        held = {}
        for projection in task.projections:
            if shard := self._shards.get(projection.name):
                for key, features in zip(keys[projection.name], (shard.inputs, shard.outputs), strict=True):
                    held[key] = self._factors.setdefault(key, torch.empty(key.rank, len(features))).view(-1)
        factors = list(held.values())
        staged = torch.cat(factors).to(groups.device)
        dist.broadcast(staged, src=task.team[getattr(groups, task.group).rank()], group=replicas)
        torch._foreach_copy_(factors, staged.cpu().split([len(factor) for factor in factors]))
