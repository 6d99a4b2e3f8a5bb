"""Lists, starts and stops pools."""

from pissa_serve.actors.launch.reservation import check_cluster_fit
from pissa_serve.clients.errors import ConflictError, UnavailableError
from pissa_serve.clients.schemas.pools import Budgets, PoolInfo, PoolRequest
from pissa_serve.service.base.access import Access
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import PoolRow
from pissa_serve.service.records.views import pool_info


class Pools:
    """Every tenant sees and may use every pool. Routes keep starting and stopping to the administrator."""

    def __init__(self, settings: Settings, database: Database, coordinators: Coordinators) -> None:
        self._settings, self._coordinators = settings, coordinators
        self.records = PoolRecords(database)

    def all(self) -> tuple[PoolInfo, ...]:
        return tuple(map(self._info, self.records.all()))

    def get(self, pool_id: str) -> PoolInfo:
        return self._info(self.records.get(pool_id))

    def start(self, principal: Principal, request: PoolRequest) -> PoolInfo:
        """Starting a running pool with the same settings changes nothing. A budget left open agrees with any."""
        Access(self._settings, principal).model(request.model)
        plan = plan_pool(request)
        if not any(row.wanted and row.name == plan.settings.name for row in self.records.all()):
            check_cluster_fit(plan.facts.layout.ranks)
        pool = self._info(self.records.start(plan))
        left_open = {name for name in Budgets.model_fields if getattr(plan.settings, name) is None}
        if pool.settings.model_dump(exclude=left_open) != plan.settings.model_dump(exclude=left_open):
            raise ConflictError(f"A pool named {pool.name} is running with other settings. Stop it first.")
        return pool

    def stop(self, pool_id: str) -> PoolInfo:
        return self._info(self.records.stop(pool_id))

    def check_ready(self) -> None:
        """The message names no model, since the probe needs no key."""
        if late := [pool for pool in self.all() if pool.status not in ("ready", "stopped")]:
            raise UnavailableError(f"The pool {late[0].id} is not ready: its status is {late[0].status}.")

    def _info(self, row: PoolRow) -> PoolInfo:
        return pool_info(row, self._coordinators.state(row))
