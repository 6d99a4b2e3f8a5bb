"""A pool's ranks, as its coordinator calls them."""

from collections.abc import Callable, Sequence
from typing import Any

from pissa_serve.actors.launch.placement import group_sizes
from pissa_serve.actors.launch.rank_group import RankGroup
from pissa_serve.actors.launch.reservation import release_lasting
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.manifest import SourceRecord
from pissa_serve.clients.schemas.pools import Budgets, RankInfo
from pissa_serve.service.base.pool_plan import PoolPlan, trainer_settings
from pissa_serve.service.pools.lanes import Ticket
from pissa_serve.service.records.tables import PoolRow

SLOW_DEADLINES = 12
"""Starting, decomposing and exporting may take so many times a pass's deadline."""


def reservation_name(pool: PoolRow) -> str:
    """Each start of a pool reserves its places once, and keeps them through every recovery."""
    return f"{pool.id}-{pool.generation}"


def release_places(pool: PoolRow, *, earlier_only: bool = False) -> None:
    last = pool.generation - earlier_only
    release_lasting(f"{pool.id}-{generation}" for generation in range(last + 1))


class RanksLost(Exception):
    """The group is gone. This is no PissaError, so that nothing mistakes it for one request's failure."""

    def __init__(self, cause: PissaError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Ranks:
    def __init__(
        self, plan: PoolPlan, spill: str, cancelled: Callable[[], bool], reservation: str | None = None
    ) -> None:
        self.settings = trainer_settings(plan.settings, spill)
        self._deadline = plan.settings.deadline_seconds
        self.suspects: Sequence[Ticket] = ()
        """The requests to blame if the ranks are lost now."""
        open_store(spill).clear()
        self._group = RankGroup(
            self.settings.layout.ranks,
            "pissa_serve.actors.training.trainer:Trainer",
            plan.source,
            plan.architecture,
            self.settings,
            cancelled=cancelled,
            timeout=max(3600, SLOW_DEADLINES * self._deadline),
            reservation=reservation,
            together=group_sizes(self.settings.layout),
        )
        self.base: SourceRecord = self.call("base")
        self.budgets: Budgets = self.call("budgets")

    def call(self, method: str, *args: Any, slow: bool = False) -> Any:
        """A Trainer method's result. A PissaError is a refusal, after which the ranks are still in step."""
        try:
            return self._group.call(method, *args, timeout=self._deadline * (SLOW_DEADLINES if slow else 1))[0]
        except PissaError as error:
            if self._group.closed:
                raise RanksLost(error) from error
            raise

    def vitals(self) -> tuple[RankInfo, ...]:
        try:
            return self._group.vitals(self._deadline)
        except PissaError as error:
            raise RanksLost(error) from error

    def close(self) -> None:
        self._group.close()
