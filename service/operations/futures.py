"""Waits for the outcomes of requests. They are read from the log; a coordinator only says when to look."""

import time
from collections import Counter

from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import UnavailableError
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records.database import Database, find
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import RequestRow

LOOK_EVERY_SECONDS = 5.0
LONG_WAITS, SHORT_SECONDS = 256, 0.5
"""A wait holds one of a replica's places. A tenant's further waits are cut short, so that others get a turn."""


class Futures:
    def __init__(self, database: Database, coordinators: Coordinators) -> None:
        self._database, self._coordinators, self._pools = database, coordinators, PoolRecords(database)
        self._waits: Counter[str] = Counter()

    async def wait(self, principal: Principal, request_id: str, seconds: float) -> RequestRow:
        """The request once it has ended, or as it is after so long. Its `result` is JSON."""
        if self._waits[principal.tenant] >= LONG_WAITS:
            seconds = min(seconds, SHORT_SECONDS)
        self._waits[principal.tenant] += 1
        try:
            return await self._wait(principal, request_id, time.monotonic() + seconds)
        finally:
            self._waits[principal.tenant] -= 1

    async def _wait(self, principal: Principal, request_id: str, deadline: float) -> RequestRow:
        while (row := await run_in_threadpool(self._read, principal, request_id)).status == "queued":
            if (left := deadline - time.monotonic()) <= 0:
                break
            if not await self._coordinators.wait(row.pool, row.id, min(left, LOOK_EVERY_SECONDS)):
                await run_in_threadpool(self._check_pool, row.pool)
        return row

    def _read(self, principal: Principal, request_id: str) -> RequestRow:
        with self._database.transaction() as session:
            return find(session, RequestRow, principal, request_id, "future")

    def _check_pool(self, pool_id: str) -> None:
        """Waiting for a pool that is not coming would be a hang."""
        pool = self._pools.get(pool_id)
        if (state := self._coordinators.state(pool)).status in ("stopped", "failed"):
            why = f"cannot start: {state.error.message}" if state.error else "is stopped."
            raise UnavailableError(f"The pool for {pool.name} {why} The request is kept, and runs once it starts.")
