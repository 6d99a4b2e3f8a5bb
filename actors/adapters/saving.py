"""Write a tenant as a layout-independent checkpoint, while training goes on."""

from collections import defaultdict
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import get_args

import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.distributed.agreement import from_all_ranks, largest, together
from pissa_serve.actors.distributed.shares import join_shares
from pissa_serve.actors.formats.checkpoint import Factors, write_shard
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex, Kind, Shard, write_index
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.schemas.manifest import SourceRecord

SHARD_BYTES = 2**30


@dataclass(frozen=True)
class Save:
    """A checkpoint whose shards are being written."""

    store: ObjectStore
    index: CheckpointIndex
    shards: Future[dict[str, Shard]]

    def finish(self, wait: bool) -> CheckpointIndex | None:
        """Collective: write the index once every rank's shards are stored. None if one is still writing."""
        if not wait and largest(not self.shards.done()):
            return None
        shards = {name: shard for part in from_all_ranks(together(self.shards.result)) for name, shard in part.items()}
        index = CheckpointIndex(**(dict(self.index) | {"shards": shards}))
        together(lambda: dist.get_rank() or write_index(self.store, index))
        return index


def begin_save(
    tenant: AdapterState, groups: Groups, base: SourceRecord, store: ObjectStore, optimizer: bool, writer: Executor
) -> Save:
    """Collective. When it returns, the state has been copied and the tenant may change."""
    spec = tenant.spec
    kinds = [kind for kind in get_args(Kind) if kind in tenant.tensors and (optimizer or kind in ("weight", "start"))]
    factors: dict[Projection, dict[Kind, Factors]] = defaultdict(dict)
    for kind in kinds:
        for projection, pair in _whole_factors(tenant, tenant.tensors[kind], groups).items():
            factors[projection][kind] = pair

    def write() -> dict[str, Shard]:
        files: dict[str, list[Projection]] = defaultdict(list)
        written = 0
        for projection, pairs in factors.items():
            files[f"rank-{groups.place.rank:04}-{written // SHARD_BYTES:03}.safetensors"].append(projection)
            written += sum(factor.nbytes for pair in pairs.values() for factor in pair)
        return {
            name: write_shard(store, name, projections, spec.settings, kinds, lambda p, kind: factors[p][kind])
            for name, projections in files.items()
        }

    step = int(tenant.tensors["step"])
    index = CheckpointIndex(base=base, settings=spec.settings, init=spec.init, step=step, kinds=tuple(kinds), shards={})
    return Save(store, index, writer.submit(write))


def _whole_factors(tenant: AdapterState, flat: Tensor, groups: Groups) -> dict[Projection, Factors]:
    """Copies in host memory. Each projection ends up on one rank: the first of the first replica that holds it."""
    place, whole = groups.place, {}
    for site, shard, a, b in tenant.layout.factors(flat):
        group, replica = (groups.etp, place.expert_dp) if site.is_expert else (groups.tp, place.dp)
        if replica:
            continue
        if site.splits_inputs:
            a = join_shares(a, shard.projection.in_features, group, 1)
        else:
            b = join_shares(b, shard.projection.out_features, group, 0)
        if group.rank() == 0:
            whole[shard.projection] = a.to("cpu", copy=True), b.to("cpu", copy=True)
    return whole
