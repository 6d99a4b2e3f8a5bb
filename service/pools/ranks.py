"""A pool's ranks, as its coordinator calls them."""

from collections.abc import Callable
from typing import TypeVar

from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.launch.placement import group_sizes
from pissa_serve.actors.launch.rank_group import RankGroup
from pissa_serve.actors.launch.reservation import release_lasting
from pissa_serve.actors.storage.store import open_store
from pissa_serve.actors.training.calls import BeginCreate, Describe, News, Reply
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.pools import RankInfo
from pissa_serve.service.base.pool_plan import PoolPlan, trainer_settings
from pissa_serve.service.records.tables import PoolRow

SLOW_DEADLINES = 12
"""Starting, decomposing and exporting may take so many times a pass's deadline."""
Result = TypeVar("Result")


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
        self._news: list[News] = []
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
        self.base, self.budgets = self.send(Describe())

    def send(self, call: RankCall[Result]) -> Result:
        """The call's result. A PissaError is a refusal, after which the ranks are still in step."""
        timeout = self._deadline * (SLOW_DEADLINES if isinstance(call, BeginCreate) else 1)
        try:
            reply: Reply[Result] = self._group.send(call, timeout=timeout)
        except PissaError as error:
            raise RanksLost(error) from error
        self._news.append(reply.news)
        if isinstance(reply.result, PissaError):
            raise reply.result
        return reply.result

    def take_news(self) -> list[News]:
        """Those that have come with the replies since the last time."""
        news, self._news = self._news, []
        return news

    def vitals(self) -> tuple[RankInfo, ...]:
        try:
            return self._group.vitals(self._deadline)
        except PissaError as error:
            raise RanksLost(error) from error

    def close(self) -> None:
        self._group.close()
