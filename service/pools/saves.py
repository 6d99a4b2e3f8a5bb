"""The checkpoints and exports that tenants ask for."""

import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import ray

from pissa_serve.actors.formats.checkpoint_index import CHECKPOINT_NAME, CheckpointIndex
from pissa_serve.actors.storage.store import open_store, record_of
from pissa_serve.clients.errors import PissaError, RankError
from pissa_serve.clients.schemas.checkpoints import EXPORTS, SaveRequest
from pissa_serve.clients.schemas.manifest import FileRecord
from pissa_serve.service.base.pool_plan import PoolPlan
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.lanes import Lane, Ticket
from pissa_serve.service.pools.ranks import SLOW_DEADLINES
from pissa_serve.service.pools.sampling import Samplers
from pissa_serve.service.pools.writes import MAX_WRITES, Writes
from pissa_serve.service.records.journal import Journal, Outcome
from pissa_serve.service.records.tables import now

MAX_EXPORTS = 2
Files = dict[str, FileRecord]


def export(plan: PoolPlan, weights: str, output: str, request: SaveRequest) -> Files | PissaError:
    """A Ray task, since it needs torch and a merged model takes long."""
    from pissa_serve.actors.adapters.export import export_merged, export_peft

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
        self._exporting: set[str] = set()
        """Adapters. Each has one export at a time, so that an earlier one never overwrites a later one."""
        self._deadlines: dict[Any, float] = {}
        """Of the running export tasks."""

    def discard_attempts(self, queued: Iterable[Ticket]) -> None:
        """Remove what earlier ranks had begun to write for these requests, open uploads included."""
        places: Counter[str] = Counter()
        with ThreadPoolExecutor(16) as cleaners:  # a failure costs only space
            for ticket in sorted((ticket for ticket in queued if ticket.kind == "save"), key=lambda each: each.seq):
                places[ticket.adapter] += 1
                if places[ticket.adapter] <= MAX_WRITES:  # later ones cannot have begun
                    cleaners.submit(open_store(self._place(ticket)[1]).clear)

    def begin(self, lane: Lane, ticket: Ticket) -> bool:
        """False: too much is being written, so ask again later."""
        request = ticket.work = ticket.work or self._journal.payload(ticket)
        exporting = request.format in EXPORTS
        if self._writes.crowded or (exporting and (lane.id in self._exporting or len(self._exporting) >= MAX_EXPORTS)):
            return False
        checkpoint_id, location = self._place(ticket)
        weights = f"{location}/weights" if exporting else location
        lane.pass_turn(ticket)
        lane.saves += 1

        def end(error: PissaError | None) -> None:
            lane.saves -= 1
            if exporting:
                self._exporting.remove(lane.id)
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
            if isinstance(index, PissaError):
                end(index)
            elif exporting:
                task = _remote_export.remote(self._plan, weights, location, request)
                self._deadlines[task] = time.monotonic() + SLOW_DEADLINES * self._plan.settings.deadline_seconds
                self._writes.after(task.future(), lambda job: publish(index, self._exported(task, job)))
            else:
                publish(index, {**index.shards, CHECKPOINT_NAME: record_of([index.encode()])})

        if exporting:
            self._exporting.add(lane.id)
        if request.format == "sampler":
            self._samplers.freeze(lane.id, checkpoint_id)
        self._writes.begin(lane.id, weights, request.with_optimizer, written, [ticket])
        return True

    def cancel_exports(self, due_before: float) -> None:
        for task, deadline in self._deadlines.items():
            if deadline < due_before:
                ray.cancel(task, force=True)

    def _place(self, ticket: Ticket) -> tuple[str, str]:
        """The checkpoint's id and location. They come from the request, so that every attempt has the same."""
        checkpoint_id = ticket.id.replace("request", "checkpoint")
        return checkpoint_id, f"{self._settings.home(ticket.tenant)}/checkpoints/{checkpoint_id}"

    def _exported(self, task: Any, job: Future[Files | PissaError]) -> Files | PissaError:
        late = self._deadlines.pop(task) < time.monotonic()
        if error := job.exception():
            cause = getattr(error, "cause", None) or "its process crashed, was killed or ran out of memory"
            return RankError(f"The export failed: {'it missed its deadline' if late else cause}.")
        return job.result()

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
