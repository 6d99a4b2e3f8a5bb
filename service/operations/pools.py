"""Lists, starts and stops pools."""

import ray
from sqlalchemy import func, select

from pissa_serve.actors.launch.machine import CORES_RESOURCE
from pissa_serve.actors.launch.reservation import check_cluster_fit
from pissa_serve.clients.errors import ConflictError, UnavailableError
from pissa_serve.clients.schemas.pools import Budgets, PoolInfo, PoolRequest
from pissa_serve.service.base.access import Access
from pissa_serve.service.base.memory.hardware import Hardware, this_machine
from pissa_serve.service.base.memory.refusal import check_memory
from pissa_serve.service.base.pool_plan import ReadWhole, plan_pool
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.readiness import WriteProbe
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import pauses
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import PoolRow, RequestRow
from pissa_serve.service.records.views import pool_info


class Pools:
    """Every tenant sees and may use every pool. Routes keep starting and stopping to the administrator."""

    def __init__(self, settings: Settings, database: Database, coordinators: Coordinators, read: ReadWhole) -> None:
        self._settings, self._database, self._coordinators = settings, database, coordinators
        self._read_whole = read
        self.records, self._probe = PoolRecords(database), WriteProbe(database)

    def all(self, principal: Principal) -> tuple[PoolInfo, ...]:
        return tuple(self._info(principal, row) for row in self.records.all())

    def get(self, principal: Principal, pool_id: str) -> PoolInfo:
        return self._info(principal, self.records.get(pool_id))

    def start(self, principal: Principal, request: PoolRequest) -> PoolInfo:
        """Starting a running pool with the same settings changes nothing. A budget left open agrees with any."""
        Access(self._settings, principal).model(request.model)
        plan = plan_pool(request, self._read_whole)
        if not any(row.wanted and row.name == plan.settings.name for row in self.records.all()):
            check_cluster_fit(plan.facts.layout.ranks)
            check_memory(plan, _embedded_machine(), self._host_bytes_taken())
        pool = self._info(principal, self.records.start(plan))
        left_open = {name for name in Budgets.model_fields if getattr(plan.settings, name) is None}
        if pool.settings.model_dump(exclude=left_open) != plan.settings.model_dump(exclude=left_open):
            raise ConflictError(f"A pool named {pool.name} is running with other settings. Stop it first.")
        return pool

    def stop(self, principal: Principal, pool_id: str) -> PoolInfo:
        return self._info(principal, self.records.stop(pool_id))

    def resume(self, principal: Principal, pool_id: str, tenant: str) -> PoolInfo:
        """End the tenant's pause, if it has one."""
        row = self.records.get(pool_id)
        with self._database.transaction() as session:
            pauses.resume(session, row.id, tenant)
        return self._info(principal, row)

    def check_ready(self) -> None:
        """The message names no model, since the probe needs no key."""
        self._probe.check()
        for row in self.records.all():
            if (status := self._coordinators.state(row).status) not in ("ready", "stopped"):
                raise UnavailableError(f"The pool {row.id} is not ready: its status is {status}.")

    def _host_bytes_taken(self) -> int:
        running = (self._coordinators.state(row) for row in self.records.all() if row.wanted)
        return sum(rank.host_bytes for state in running for rank in state.ranks)

    def _info(self, principal: Principal, row: PoolRow) -> PoolInfo:
        with self._database.transaction() as session:
            paused = pauses.in_force(session, row.id)
            queued = session.scalar(
                select(func.count()).where(RequestRow.status == "queued", RequestRow.pool == row.id)
            )
        shown = [pause for pause in paused if principal.is_admin or pause.tenant == principal.tenant]
        state = self._coordinators.state(row).model_copy(update={"queued_requests": queued})
        return pool_info(row, state, shown)


def _embedded_machine() -> Hardware | None:
    """None on the user's own cluster, where ranks may run on other machines, and on some that have yet to join."""
    resources = ray.cluster_resources()
    embedded = CORES_RESOURCE in resources and len(ray.nodes()) == 1
    return this_machine(int(resources.get("GPU", 0))) if embedded else None
