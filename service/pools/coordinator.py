"""The Ray actor that runs one pool. It keeps nothing that is not in the records, so it may be killed at any time."""

import asyncio
import queue
import threading
import time
from collections import OrderedDict, defaultdict
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import ray
from prometheus_client import Metric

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
from pissa_serve.service.pools.passes import SmallerBatches
from pissa_serve.service.pools.ranks import Ranks, RanksLost, release_places, reservation_name
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import PoolRow

TEND_SECONDS = 1.0
POLL_SECONDS = 0.01
MAX_PAUSE_SECONDS = 60
REMEMBERED = 10_000


class Coordinator:
    """Its methods answer at once, on Ray's event loop. The work is done by one thread."""

    def __init__(self, settings: Settings, pool: PoolRow) -> None:
        self._settings, self._pool, self._database = settings, pool, Database(settings)
        write_logs(settings.data_dir / "logs", settings.log_days)
        meters.start()
        self._request = PoolRequest(**pool.settings)
        self._state = PoolState(status="starting", micro_batch_tokens=self._request.micro_batch_tokens)
        self._tiers: dict[str, Tier] = {}
        self._announced: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._released: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._waiters: dict[str, set[Future[None]]] = defaultdict(set)
        self._handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    async def announce(self, request_id: str) -> None:
        """Only a hint: the log is also searched every second."""
        self._announced.put(request_id)

    async def release(self, adapter_id: str) -> None:
        self._released.put(adapter_id)

    async def wait(self, request_id: str, seconds: float) -> bool:
        """Whether the request has ended."""
        ended: Future[None] = Future()
        with self._lock:
            if request_id in self._ended:
                return True
            self._waiters[request_id].add(ended)
        try:
            await asyncio.wait([asyncio.wrap_future(ended)], timeout=seconds)
        finally:
            with self._lock:
                self._waiters[request_id].discard(ended)
                if not self._waiters[request_id]:
                    del self._waiters[request_id]
        return ended.done()

    async def state(self, generation: int) -> PoolState:
        """That of this start of the pool. If the start asked about is a later one, it has yet to begin."""
        return self._state if generation == self._pool.generation else PoolState(status="starting")

    async def confirm(self, settings: Settings) -> bool:
        """Say that it lives. If the service was deployed anew with other settings, it makes way for a successor."""
        if settings.model_dump(exclude={"pools"}) != self._settings.model_dump(exclude={"pools"}):
            await self.stop()
        return True

    async def metrics(self) -> list[Metric]:
        return list(meters.REGISTRY.collect())

    async def tiers(self, adapter_ids: list[str]) -> dict[str, Tier]:
        return {each: tier for each in adapter_ids if (tier := self._tiers.get(each))}

    async def stop(self) -> None:
        """Drain, and then end this actor."""
        self._stopping.set()
        self._announced.put("")

    def _run(self) -> None:
        failures = 0
        try:
            with about(pool=self._pool.name), repeating("pool's watch", TEND_SECONDS, self._check_wanted):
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
        journal = Journal(self._settings, self._database, self._pool, self._end)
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
            engine = Engine(self._settings, plan, ranks, journal, tokens)
            stack.callback(engine.close)
            try:
                self._feed(engine, ranks, journal)
            except SmallerBatches as smaller:
                self._report("recovering", smaller, micro_batch_tokens=smaller.tokens)
            except Exception as error:
                journal.blame(engine.suspects)
                self._report("recovering", error)
        return True

    def _feed(self, engine: Engine, ranks: Ranks, journal: Journal) -> None:
        tended, pause, store = 0.0, 0.0, meters.NO_STORE
        logger.info("The pool has its ranks.")
        engine.resume()
        while not self._stopping.is_set():
            engine.add(journal.take(_taken(self._announced, pause)))
            if time.monotonic() - tended > TEND_SECONDS:
                engine.add(journal.take())
                for adapter_id in _taken(self._released, 0):
                    engine.release(adapter_id)
                engine.tend()
                before, store = store, ranks.call("status")  # which also finds a rank that died while idle
                meters.observe_store(before, store)
                self._tiers, tended = dict(store.tiers), time.monotonic()
                self._update(
                    status="ready",
                    error=None,
                    queued_requests=len(journal.open),
                    adapter_bytes=store.used_bytes,
                    ranks=ranks.vitals(),
                )
            pause = 0.0 if engine.work() else POLL_SECONDS if engine.expecting else TEND_SECONDS
        while not engine.drain():
            time.sleep(POLL_SECONDS)

    def _end(self, request_id: str) -> None:
        with self._lock:
            self._ended[request_id] = None
            if len(self._ended) > REMEMBERED:
                self._ended.popitem(last=False)
            for waiter in self._waiters.pop(request_id, ()):
                waiter.set_result(None)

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


def _taken(items: queue.SimpleQueue[str], seconds: float) -> list[str]:
    """All that are there, after waiting so long for the first."""
    taken: list[str] = []
    with suppress(queue.Empty):
        while True:
            taken.append(items.get(timeout=0 if taken else seconds))
    return taken
