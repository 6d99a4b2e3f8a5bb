"""Snapshots bound the replay after a crash, and let the log be trimmed."""

import time
from collections.abc import Callable
from typing import Any

from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.logs import about, logger
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.lanes import Lane
from pissa_serve.service.pools.writes import Writes
from pissa_serve.service.records.journal import Journal

RETRY_SECONDS = 10


class Snapshots:
    """An adapter has two places. One is written while the record points at the other."""

    def __init__(self, settings: Settings, pool: PoolRequest, journal: Journal, writes: Writes) -> None:
        self._settings, self._pool, self._journal, self._writes = settings, pool, journal, writes

    def due(self, lane: Lane, leaving: bool) -> bool:
        return not (lane.writing or self._writes.full) and self.wanted(lane, leaving)

    def wanted(self, lane: Lane, leaving: bool = False) -> bool:
        if not lane.unsaved_requests or time.monotonic() < lane.snapshot_after:
            return False
        pool = self._pool
        return (
            leaving or lane.unsaved_requests >= pool.snapshot_requests or lane.unsaved_seconds >= pool.snapshot_seconds
        )

    def take(self, lane: Lane) -> None:
        requests, seconds = lane.unsaved_requests, lane.unsaved_seconds
        lane.unsaved_requests, lane.unsaved_seconds = 0, 0.0

        def record(stored: dict[str, Any] | PissaError) -> None:
            if not isinstance(stored, PissaError):
                self._journal.record_snapshot(
                    lane, {name: stored[name] for name in ("snapshot", "snapshot_seq", "size")}
                )
                return
            with about(tenant=lane.tenant, adapter=lane.id):
                logger.error("A snapshot failed, and will be tried again: %s", stored)
            lane.unsaved_requests += requests * lane.resident
            lane.unsaved_seconds += seconds
            lane.snapshot_after = time.monotonic() + RETRY_SECONDS

        self.write(lane, record)

    def write(self, lane: Lane, record: Callable[[dict[str, Any] | PissaError], None]) -> None:
        """`record` gets the values that point the adapter's record at the snapshot, and must store them."""
        places = [f"{self._settings.snapshots(lane.tenant, lane.id)}/{slot}" for slot in "ab"]
        old = self._journal.adapter(lane.id).snapshot
        new, seq = places[old == places[0]], lane.applied
        lane.snapshotting = True

        def release() -> None:
            lane.snapshotting = False

        def written(index: CheckpointIndex | PissaError) -> None:
            if isinstance(index, PissaError):
                record(index)
                self._writes.clear(new, release)
                return
            size = sum(shard.size for shard in index.shards.values())
            record({"snapshot": new, "snapshot_seq": seq, "size": size, "step": index.step})
            self._writes.clear(old or places[1], release)

        self._writes.begin(lane.id, new, True, written, lane.waiting if lane.loading else ())
