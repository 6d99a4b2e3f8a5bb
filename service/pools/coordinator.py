"""The Ray actor that runs one pool. It keeps nothing that is not in the records, so it may be killed at any time."""

import asyncio
import threading
import time
from contextlib import ExitStack
from typing import Any

import ray
from prometheus_client import Metric

from pissa_serve.actors.sampling.drafts import Heard
from pissa_serve.actors.training.calls import Status
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.pools import PoolRequest, PoolState, PoolStatus, Tier
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.base.background import repeating
from pissa_serve.service.base.logs import about, logger, write_logs
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools import meters
from pissa_serve.service.pools.engine import Engine
from pissa_serve.service.pools.feed import Feed
from pissa_serve.service.pools.inbox import Cancelled, Hint, Released
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.arrivals import begin_draining
from pissa_serve.service.pools.planning.faults import obstacles
from pissa_serve.service.pools.planning.planner import is_drained
from pissa_serve.service.pools.ranks import Ranks, RanksLost, release_places, reservation_name
from pissa_serve.service.pools.runner import SmallerBatches
from pissa_serve.service.pools.watchers import Drafts
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.notices import Accepted, Ended
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import PoolRow

WATCH_SECONDS = 1.0
MAX_PAUSE_SECONDS = 60
ANSWER_SECONDS = 5.0
"""A pool that takes longer over one call counts as silent."""


def silence(since: float) -> int:
    """The seconds from a monotonic time until now, if they are enough to count."""
    seconds = round(time.monotonic() - since)
    return seconds if seconds >= ANSWER_SECONDS else 0


class Coordinator:
    """Its methods answer at once, on Ray's event loop. The work is done by one thread."""

    def __init__(self, settings: Settings, pool: PoolRow) -> None:
        self._settings, self._pool, self._database = settings, pool, Database(settings)
        write_logs(settings.data_dir / "logs", settings.log_days)
        meters.start()
        self._request = PoolRequest(**pool.settings)
        self._state = PoolState(status="starting", micro_batch_tokens=self._request.micro_batch_tokens)
        self._tiers: dict[str, Tier] = {}
        self._obstacles: dict[str, str] = {}
        self._stopping, self._feed = threading.Event(), Feed()
        self._engine: Engine | None = None
        self._call_began = time.monotonic()
        self._handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    async def announce(self, accepted: list[Accepted]) -> None:
        # What was accepted after the pool was started anew is for the next coordinator.
        self._hint(*(each for each in accepted if each.generation == self._pool.generation))

    async def cancelled(self, request_id: str) -> None:
        self._feed.publish([Ended(request_id)])
        self._hint(Cancelled(request_id))

    async def release(self, adapter_id: str) -> None:
        self._hint(Released(adapter_id))

    async def follow(self, *place: Any) -> Any:
        return await self._feed.follow(*place)

    async def drafts(self, heard: dict[str, Heard], seconds: float) -> Drafts:
        if engine := self._engine:
            return await engine.watchers.wait(heard, seconds)
        return await asyncio.sleep(seconds, {})

    async def state(self, generation: int) -> PoolState:
        """That of this start of the pool. If the start asked about is a later one, it has yet to begin."""
        if generation != self._pool.generation:
            return PoolState(status="starting")
        silent_seconds = silence(self._call_began) if self._state.status == "ready" else 0
        return self._state.model_copy(update={"silent_seconds": silent_seconds})

    async def confirm(self, settings: Settings) -> bool:
        """Say that it lives. If the service was deployed anew with other settings, it makes way for a successor."""
        if settings.model_dump(exclude={"pools"}) != self._settings.model_dump(exclude={"pools"}):
            await self.stop()
        return True

    async def metrics(self) -> list[Metric]:
        return list(meters.REGISTRY.collect())

    async def tiers(self, adapter_ids: list[str]) -> dict[str, Tier]:
        return {each: tier for each in adapter_ids if (tier := self._tiers.get(each))}

    async def obstacles(self) -> dict[str, str]:
        return self._obstacles

    async def stop(self) -> None:
        """Drain, and then end this actor."""
        self._stopping.set()
        self._hint()

    def _hint(self, *hints: Hint) -> None:
        """With no engine they are dropped: the next one reads the log."""
        if engine := self._engine:
            engine.inbox.put(*hints)

    def _run(self) -> None:
        failures = 0
        try:
            with about(pool=self._pool.name), repeating("pool's watch", WATCH_SECONDS, self._check_wanted):
                while not self._stopping.is_set():
                    failures = 0 if self._serve() else failures + 1
                    self._stopping.wait(min(2**failures - 1, MAX_PAUSE_SECONDS))
        finally:
            ray.kill(self._handle)

    def _check_wanted(self) -> None:
        row = PoolRecords(self._database).get(self._pool.id)
        if not row.wanted or row.generation != self._pool.generation:
            self._stopping.set()

    def _serve(self) -> bool:
        """One group of ranks, from start to end. False if it did not start."""
        journal = Journal(self._settings, self._database, self._pool, self._feed.publish)
        with ExitStack() as stack:
            try:
                plan = plan_pool(self._request)
                release_places(self._pool, earlier_only=True)
                spill = f"{self._settings.store_location}/spill/{self._pool.id}"
                ranks = Ranks(plan, spill, self._stopping.is_set, reservation_name(self._pool))
            except Exception as error:
                self._report("failed", error)
                return False
            stack.callback(ranks.close)
            chosen = ranks.budgets.micro_batch_tokens
            tokens = min(self._state.micro_batch_tokens or chosen, chosen)
            self._update(budgets=ranks.budgets, micro_batch_tokens=tokens)
            self._engine = engine = Engine(self._settings, plan, ranks, journal, tokens)
            stack.callback(engine.close)
            try:
                self._drive(engine, ranks)
            except SmallerBatches as smaller:
                self._report("recovering", smaller, micro_batch_tokens=smaller.tokens)
            except Exception as error:
                journal.blame(engine.running, redact(str(error)))
                self._report("recovering", error)
            self._engine, self._obstacles = None, {}
        return True

    def _drive(self, engine: Engine, ranks: Ranks) -> None:
        store = meters.NO_STORE
        logger.info("The pool has its ranks.")
        engine.resume()
        while not self._stopping.is_set():
            self._call_began = time.monotonic()
            if isinstance(engine.advance(), calls.Tick):
                before, store = store, ranks.send(Status())  # which also finds a rank that died while idle
                meters.observe_store(before, store)
                self._tiers = dict(store.tiers)
                self._note_obstacles(obstacles(engine.pool))
                self._update(
                    status="ready",
                    error=None,
                    adapter_bytes=store.used_bytes,
                    ranks=ranks.vitals(),
                )
        begin_draining(engine.pool, time.monotonic())
        while not is_drained(engine.pool):
            engine.advance()

    def _note_obstacles(self, reasons: dict[str, str]) -> None:
        for reason in {reasons[name] for name in reasons.keys() - self._obstacles.keys()}:
            logger.warning("%s", reason)
        self._obstacles = reasons

    def _update(self, **values: object) -> None:
        self._state = self._state.model_copy(update=values)

    def _report(self, status: PoolStatus, error: Exception, **values: object) -> None:
        if self._stopping.is_set():
            return
        cause = error.cause if isinstance(error, RanksLost) else error
        logger.error("The pool's status is %s.", status, exc_info=cause)
        meters.recoveries.inc(status == "recovering")
        meters.observe_store(meters.NO_STORE, meters.NO_STORE)
        problem = Problem(code=getattr(cause, "code", PissaError.code), message=redact(str(cause)))
        self._tiers, recoveries = {}, self._state.recoveries + (status == "recovering")
        self._update(status=status, error=problem, adapter_bytes={}, ranks=(), recoveries=recoveries, **values)
