"""Write an adapter as a layout-independent checkpoint, while training goes on."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import get_args

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters.flat_layout import FlatLayout, Slot, is_replicated
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.adapters.transfers import Transfers
from pissa_serve.actors.distributed.agreement import from_all_ranks, together
from pissa_serve.actors.formats.checkpoint import Factors, write_shard
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex, Kind, ShardFile, write_index
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.kernels.factors import A, B
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ConflictError, PissaError
from pissa_serve.clients.schemas.manifest import SourceRecord

SHARD_BYTES = 2**30


class Saver:
    """First every rank writes its shards. Then the first writes the index, without which there is no checkpoint."""

    def __init__(self, groups: Groups, base: SourceRecord, transfers: Transfers) -> None:
        self._groups, self._base, self._transfers = groups, base, transfers
        self._writing: set[str] = set()
        self.ended: dict[str, CheckpointIndex | PissaError] = {}
        """By location, until the caller takes it out."""

    def begin(self, adapter: AdapterState, location: str, optimizer: bool) -> None:
        """Collective. When it returns, the state has been copied and the adapter may change.

        With `optimizer`, Adam's state and a pending gradient are included.
        """
        if location in self._writing:
            raise ConflictError(f"A checkpoint is already being written to {location}.")
        store, spec = together(lambda: open_store(location)), adapter.spec
        step, earlier_steps = torch.stack((adapter.tensors["step"], adapter.tensors["earlier_steps"])).int().tolist()
        wanted = get_args(Kind) if optimizer else ("weight", "start")
        kinds = tuple(kind for kind in wanted if kind in adapter.tensors)

        def end(outcome: CheckpointIndex | PissaError) -> None:
            self._writing.remove(location)
            self.ended[location] = outcome

        def publish(own: dict[str, ShardFile] | PissaError) -> None:
            if isinstance(own, PissaError):
                end(own)
                return
            shards = {name: shard for part in from_all_ranks(own) for name, shard in part.items()}
            index = CheckpointIndex(
                base=self._base,
                settings=spec.settings,
                init=spec.init,
                step=step,
                earlier_steps=earlier_steps,
                kinds=kinds,
                shards=shards,
            )

            def write() -> CheckpointIndex:
                if self._groups.place.rank == 0:
                    write_index(store, index)
                return index

            self._transfers.begin(write, end)

        self._transfers.begin(_shard_writer(adapter, kinds, self._groups, store), publish)
        self._writing.add(location)


def _shard_writer(
    adapter: AdapterState, kinds: Sequence[Kind], groups: Groups, store: ObjectStore
) -> Callable[[], dict[str, ShardFile]]:
    """Collective: copy the state. The function that it gives writes this rank's part of the copy."""
    spec = adapter.spec
    copies = {kind: _HostCopy(adapter.layout, adapter.tensors[kind], groups) for kind in kinds}
    layout, prefix = adapter.layout, f"rank-{groups.place.rank:04}"

    def write() -> dict[str, ShardFile]:
        files: dict[str, list[Projection]] = defaultdict(list)
        places, written = {}, 0
        for slot in layout.slots.values():
            for index, p in layout.targets(slot) if copies["weight"].holds(slot) else ():
                places[p.name] = slot, index
                files[f"{prefix}-{written // SHARD_BYTES:03}.safetensors"].append(p)
                written += 4 * len(kinds) * slot.rank * (p.in_features + p.out_features)

        def factors(projection: Projection, kind: Kind) -> Factors:
            return copies[kind].factors(*places[projection.name])

        return {name: write_shard(store, name, held, spec.settings, kinds, factors) for name, held in files.items()}

    return write


class _HostCopy:
    """One flat buffer in host memory, region by region, with the pieces that other ranks hold.

    Each projection ends up on one rank: the first of the first replica that holds it. Making one is collective.
    """

    def __init__(self, layout: FlatLayout, flat: Tensor, groups: Groups) -> None:
        self._regions: dict[tuple[bool, bool], tuple[int, list[Tensor]]] = {}
        place = groups.place
        for region in layout.regions:
            group, replica = (groups.etp, place.expert_dp) if region.experts else (groups.tp, place.dp)
            first = group.rank() == 0
            if replica or (region.replicated and not first):
                continue
            pieces = [flat[region.elements].to("cpu", copy=True)]
            if not region.replicated and group.size() > 1:
                own, pieces = pieces[0], [torch.empty_like(pieces[0]) for _ in range(group.size() * first)]
                dist.gather(own, pieces or None, group=group, group_dst=0)
            if first:
                self._regions[region.experts, region.replicated] = region.elements.start, pieces

    def holds(self, slot: Slot) -> bool:
        return (slot.site.is_expert, True) in self._regions

    def factors(self, slot: Slot, index: int) -> Factors:
        """The whole factors of one of the slot's projections."""
        whole = []
        for factor in (A, B):
            origin, pieces = self._regions[slot.site.is_expert, is_replicated(slot.site, factor)]
            whole.append(torch.cat([slot.view(piece, factor, origin)[index] for piece in pieces], 1))
        return whole[A], whole[B][:, : slot.shard.projections[index].out_features].T
