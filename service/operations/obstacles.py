"""Why queued requests cannot run at present. Waiting for them in silence would be a hang."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import PissaError, UnavailableError
from pissa_serve.service.base.recent import Recent
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import pauses
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import RequestRow

NAMED = 10
SHARED_SECONDS = 0.5
"""All who wait for a pool share one look at it for so long."""


class _Reasons(NamedTuple):
    for_all: str | None
    by_tenant: dict[str, str]
    postponed: dict[str, str]
    """By adapter, and for sampling by request."""


class Obstacles:
    def __init__(self, database: Database, coordinators: Coordinators) -> None:
        self._database, self._coordinators, self._pools = database, coordinators, PoolRecords(database)
        self._looks = Recent[asyncio.Task[_Reasons]](SHARED_SECONDS, 1024)

    async def of(self, queued: Iterable[FutureState]) -> dict[str, PissaError]:
        """By request, for those that have one."""
        pools: dict[str, _Reasons] = {}
        found: dict[str, PissaError] = {}
        for request in queued:
            if request.pool not in pools:
                pools[request.pool] = await self._shared_look(request.pool)
            for_all, by_tenant, postponed = pools[request.pool]
            if reason := for_all or by_tenant.get(request.tenant) or postponed.get(request.adapter or request.id):
                if request.kind == "delete":
                    reason += await run_in_threadpool(self._ahead_of, request)
                found[request.id] = UnavailableError(reason)
        return found

    async def _shared_look(self, pool_id: str) -> _Reasons:
        if (look := self._looks.get(pool_id)) is None:
            look = asyncio.create_task(run_in_threadpool(self._look, pool_id))
            self._looks.put(pool_id, look)
        return await asyncio.shield(look)

    def _look(self, pool_id: str) -> _Reasons:
        pool = self._pools.get(pool_id)
        if (state := self._coordinators.state(pool)).status in ("stopped", "failed"):
            why = f"cannot start: {state.error.message}" if state.error else "is stopped."
            return _Reasons(f"The pool for {pool.name} {why} The request is kept, and runs once it starts.", {}, {})
        with self._database.transaction() as session:
            paused = pauses.in_force(session, pool_id)
        reasons = {
            pause.tenant: f"The pool for {pool.name} has paused {pause.tenant} until {pause.until:%H:%M} UTC: "
            f"{pause.reason} The request is kept, and runs then, or once the operator ends the pause."
            for pause in paused
        }
        return _Reasons(None, reasons, self._coordinators.obstacles(pool_id))

    def _ahead_of(self, deletion: FutureState) -> str:
        own = RequestRow.adapter == deletion.adapter, RequestRow.status == "queued", RequestRow.id != deletion.id
        with self._database.transaction() as session:
            ids = session.scalars(select(RequestRow.id).where(*own).order_by(RequestRow.seq).limit(NAMED)).all()
        return f" To delete the adapter sooner, cancel the requests before it: {', '.join(ids)}." if ids else ""
