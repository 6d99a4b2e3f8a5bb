"""The checkpoints and exports that tenants ask for."""

from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import ray

from pissa_serve.actors.artifacts.checkpoint_index import CHECKPOINT_NAME, CheckpointIndex
from pissa_serve.actors.artifacts.store import open_store, record_of
from pissa_serve.clients.errors import PissaError, RankError
from pissa_serve.clients.schemas.checkpoints import EXPORTS, SaveRequest
from pissa_serve.clients.schemas.manifest import FileRecord
from pissa_serve.service.pools.lanes import Lane, Ticket
from pissa_serve.service.pools.plan import PoolPlan
from pissa_serve.service.pools.sampling import Samplers
from pissa_serve.service.pools.writes import Writes
from pissa_serve.service.records.journal import Journal, Outcome
from pissa_serve.service.records.tables import now
from pissa_serve.service.settings import Settings

MAX_EXPORTS = 2
Files = dict[str, FileRecord]


def export(plan: PoolPlan, weights: str, output: str, request: SaveRequest) -> Files | PissaError:
    """A Ray task, since it needs torch and a merged model takes long."""
    from pissa_serve.actors.artifacts.export import export_merged, export_peft

    try:
        if request.format == "merged":
            files = export_merged(weights, plan.source, plan.architecture, output, request.dtype)
        else:
            dtype = request.dtype or "float32"
            files = export_peft(weights, plan.source, plan.architecture, output, dtype, request.expert_format)
        open_store(weights).clear()
    except PissaError as error:
        return error
    return files


_remote_export: Any = ray.remote(num_cpus=0, max_retries=0)(export)


class Saves:
    def __init__(
        self, settings: Settings, plan: PoolPlan, journal: Journal, writes: Writes, samplers: Samplers
    ) -> None:
        self._settings, self._plan, self._journal = settings, plan, journal
        self._writes, self._samplers = writes, samplers
        self._exports: dict[str, Any] = {}
        self.writing: set[Ticket] = set()

    def begin(self, lane: Lane, ticket: Ticket) -> bool:
        """False: too much is being written, so ask again later."""
        request = ticket.work = ticket.work or self._journal.payload(ticket)
        exporting = request.format in EXPORTS
        if self._writes.full or (exporting and len(self._exports) >= MAX_EXPORTS):
            return False
        # The id comes from the request, so that an attempt after a crash writes to the same place.
        checkpoint_id = ticket.id.replace("request", "checkpoint")
        location = f"{self._settings.home(lane.tenant)}/checkpoints/{checkpoint_id}"
        weights = f"{location}/weights" if exporting else location
        lane.pass_turn(ticket)
        lane.saves += 1
        self.writing.add(ticket)

        def end(error: PissaError | None) -> None:
            lane.saves -= 1
            self._exports.pop(ticket.id, None)
            if error:
                self._samplers.drop(checkpoint_id)
                self._journal.finish([Outcome(ticket, error)])
                self._writes.clear(location)

        def publish(index: CheckpointIndex, files: Files | PissaError) -> None:
            if isinstance(files, PissaError):
                return end(files)
            values = self._values(lane, request, index, files) | {"id": checkpoint_id, "location": location}
            try:
                self._journal.finish_save(ticket, values, request.overwrite)
            except PissaError as error:
                return end(error)
            return end(None)

        def written(index: CheckpointIndex | PissaError) -> None:
            self.writing.remove(ticket)
            if isinstance(index, PissaError):
                end(index)
            elif exporting:
                task = self._exports[ticket.id] = _remote_export.remote(self._plan, weights, location, request)
                self._writes.after(task.future(), lambda job: publish(index, _exported(job)))
            else:
                publish(index, {**index.shards, CHECKPOINT_NAME: record_of([index.encode()])})

        if exporting:
            self._exports[ticket.id] = None
        if request.format == "sampler":
            self._samplers.freeze(lane.id, checkpoint_id)
        self._writes.begin(lane.id, weights, request.with_optimizer, written)
        return True

    def close(self) -> None:
        for task in filter(None, self._exports.values()):
            ray.cancel(task, force=True)

    def _values(self, lane: Lane, request: SaveRequest, index: CheckpointIndex, files: Files) -> dict[str, Any]:
        adapter = self._journal.adapter(lane.id)
        renewed = request.format == "sampler" and request.name is None and request.ttl_seconds is None
        seconds = self._settings.sampler_seconds if renewed else request.ttl_seconds
        return {
            **{name: getattr(adapter, name) for name in ("tenant", "pool", "dtype", "expert_dtype")},
            "adapter": adapter.id,
            "name": request.name,
            "format": request.format,
            "optimizer": request.with_optimizer,
            "labels": request.metadata,
            "settings": index.settings.model_dump(),
            "init": index.init,
            "step": index.step,
            "files": {name: {"size": file.size, "sha256": file.sha256} for name, file in files.items()},
            "size": sum(file.size for file in files.values()),
            "expires": now() + timedelta(seconds=seconds) if seconds else None,
            "renewed": renewed,
        }


def _exported(job: Future[Files | PissaError]) -> Files | PissaError:
    if error := job.exception():
        cause = getattr(error, "cause", None) or "its process crashed, was killed or ran out of memory"
        return RankError(f"The export failed: {cause}.")
    return job.result()
