"""Where snapshots and checkpoints go, and the records that publish them."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

from pissa_serve.actors.formats.checkpoint_index import CHECKPOINT_NAME, CheckpointIndex
from pissa_serve.actors.storage.store import open_store, record_of
from pissa_serve.actors.training.calls import BeginSave, Freeze
from pissa_serve.clients.errors import PissaError, StorageError
from pissa_serve.clients.schemas.sampling import IN_FLIGHT
from pissa_serve.service.base.places import recorded
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import check_present
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.adapters import MAX_WRITES
from pissa_serve.service.pools.planning.state import Request, Start, Write
from pissa_serve.service.pools.ranks import Ranks
from pissa_serve.service.records.entries import checkpoint_id
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.tables import new_id, now

LOOK_SECONDS = 2.0


class Writes:
    def __init__(self, settings: Settings, ranks: Ranks, journal: Journal) -> None:
        self._settings, self._ranks, self._journal = settings, ranks, journal
        self._looker = ThreadPoolExecutor(1)
        self._look: Future[None] | None = None

    def begin(self, call: calls.BeginWrite) -> calls.Begun:
        self.check_store()
        queue, request = call.queue, call.request
        if request is None or request.kind != "save":
            # A new place each time, so that whoever reads the last one, such as a backup, finds it whole.
            place = f"{self._settings.snapshots(queue.tenant, queue.id)}/{new_id('snapshot')}"
            write = Write(queue, request, place, seq=queue.applied)
            self._ranks.send(BeginSave(queue.id, write.weights, optimizer=True))
            return calls.Begun(write)
        write = Write(queue, request, self._place(request))
        self._ranks.send(BeginSave(queue.id, write.weights, request.payload.with_optimizer))
        if call.freeze:
            with suppress(PissaError):
                self._ranks.send(Freeze(queue.id, checkpoint_id(request.id)))
                return calls.Begun(write, frozen=checkpoint_id(request.id))
        return calls.Begun(write)

    def publish(self, write: Write, start: Start | None) -> None:
        index = write.index
        assert index
        self.check_store()
        if write.request and not write.is_snapshot:
            values = self._checkpoint(write, write.request, index)
            self._journal.finish_save(write.request, values, write.request.payload.overwrite)
            return
        size = sum(shard.size for shard in index.shards.values())
        snapshot = {"snapshot": recorded(self._settings, write.location), "size": size}
        if write.request and start:
            self.confirm(write.request, start, snapshot | {"step": index.step})
        else:
            self._journal.record_snapshot(write.queue.id, write.queue.tenant, snapshot | {"snapshot_seq": write.seq})

    def confirm(self, request: Request, start: Start, snapshot: dict[str, Any]) -> None:
        """Answer a creation or a load."""
        shape = {"settings": start.spec.settings.model_dump(), "init": start.spec.init}
        base = {"fingerprint": self._ranks.base.fingerprint}
        self._journal.finish_start(request, shape | base | snapshot, start.gradient)

    def clear(self, write: Write) -> None:
        """Remove what a failed write has left, or the snapshots before a published one."""
        folder, _, name = write.location.rpartition("/")
        if not write.published:
            open_store(write.location).clear()
        elif not self._journal.is_held(recorded(self._settings, folder)):  # else they go after the next one
            open_store(folder).clear(keep=name)

    def check_store(self) -> None:
        """On another thread, since a mount that hangs must not stop the pool."""
        if self._look is None or self._look.done():
            self._look = self._looker.submit(check_present, self._settings)
            with suppress(TimeoutError):
                self._look.result(LOOK_SECONDS)
                return
        raise StorageError(f"The store at {self._settings.store_location} does not answer.")

    def discard_attempts(self, requests: Iterable[Request]) -> None:
        """Remove what earlier ranks had begun to write for these requests, open uploads included."""
        places: Counter[str] = Counter()
        with ThreadPoolExecutor(16) as cleaners:  # a failure costs only space
            for save in sorted((each for each in requests if each.kind == "save"), key=lambda each: each.seq):
                places[save.adapter] += not save.cancelled
                if places[save.adapter] <= 2 * MAX_WRITES:  # later ones cannot have begun
                    cleaners.submit(open_store(self._place(save)).clear)

    def _place(self, save: Request) -> str:
        return self._settings.checkpoint(save.tenant, checkpoint_id(save.id))

    def _checkpoint(self, write: Write, save: Request, index: CheckpointIndex) -> dict[str, Any]:
        adapter, asked = self._journal.adapter(save.adapter), save.payload
        files = write.files or {**index.shards, CHECKPOINT_NAME: record_of([index.encode()])}
        renewed = asked.format == "sampler" and asked.name in (None, IN_FLIGHT) and asked.ttl_seconds is None
        seconds = self._settings.sampler_seconds if renewed else asked.ttl_seconds
        return {
            **{name: getattr(adapter, name) for name in ("tenant", "pool", "dtype", "expert_dtype")},
            "id": checkpoint_id(save.id),
            "location": recorded(self._settings, write.location),
            "adapter": adapter.id,
            "name": asked.name,
            "format": asked.format,
            "optimizer": asked.with_optimizer,
            "labels": asked.metadata | ({"seq": str(save.seq)} if asked.name == IN_FLIGHT else {}),
            "settings": index.settings.model_dump(),
            "init": index.init,
            "step": index.step,
            "files": {name: {"size": file.size, "sha256": file.sha256} for name, file in files.items()},
            "size": sum(file.size for file in files.values()),
            "expires": now() + timedelta(seconds=seconds) if seconds else None,
            "renewed": renewed,
        }
