"""Carries out the planner's calls on the simulated parts, as the engine and its runner do on the real ones."""

import heapq
import itertools
from dataclasses import replace
from types import SimpleNamespace

from pissa_serve.clients.errors import InvalidRequestError, JobCancelledError, StorageError, UnavailableError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.pools.planning import arrivals, calls
from pissa_serve.service.pools.planning.blame import to_blame
from pissa_serve.service.pools.planning.outcomes import apply, apply_news, apply_transfer_end
from pissa_serve.service.pools.planning.planner import next_call
from pissa_serve.service.pools.planning.scheduler import Scheduler
from pissa_serve.service.pools.planning.state import STARTS, Capacity, Pool, Start, Write
from pissa_serve.service.records.entries import Ending, Gradient, checkpoint_id
from tests.service.pools.simulation.log import Log
from tests.service.pools.simulation.ranks import Crash, Model, Ranks

ON_RANKS = (calls.Train, calls.Step, calls.Generate, calls.Create, calls.BeginWrite, calls.Tick)
SMALL = Capacity(micro_batch_tokens=64, micro_batches=2, cache_tokens=400)


class World:
    """`delay(name)` is how long the store takes over something of that adapter or sampler."""

    def __init__(self, capacity=SMALL, on_device=1000, on_host=0, delay=lambda name: 0.02, **settings):
        self.now, self.delay, self.store, self.paused = 0.0, delay, {}, set()
        self.log, self.crashes, self.crash_next = Log(lambda: self.now), [], False
        self._shape = PoolRequest(model="simulated", **settings), capacity, on_device, on_host
        self.store_fails = lambda: False
        self.begun = {}
        """What each write was to hold, whether or not it reached the store."""
        self._order = itertools.count()
        self._start()

    def tell(self, row):
        """The API's hint, or a search of the log."""
        logged, pool = row.logged, self.pool
        if logged.id in pool.requests:
            if logged.cancelled:
                arrivals.cancel(pool, pool.requests[logged.id])
        elif row.is_open:
            if logged.adapter and logged.adapter not in pool.queues:
                standing = self.log.adapters[logged.adapter].standing
                arrivals.open_queue(pool, logged.adapter, logged.tenant, standing, self.now)
            arrivals.arrive(pool, replace(logged), self.now)

    def advance(self, meanwhile=lambda: None):
        """One call. `meanwhile` happens while it runs."""
        call, start = next_call(self.pool, self.now), self.now
        meanwhile()
        try:
            if self.crash_next and isinstance(call, ON_RANKS):
                raise Crash
            outcome = self._run(call)
        except Crash:
            self.crashes.append(blamed := to_blame(self.pool, call))
            self.log.blame(blamed)
            self._start()
            return call
        self.now += 0.02 if isinstance(call, calls.Train | calls.Generate) else 0.001
        apply(self.pool, call, outcome, self.now - start, self.now)
        apply_news(self.pool, self.ranks.news(), self.now)
        while self._transfers and self._transfers[0][0] <= self.now:
            heapq.heappop(self._transfers)[2]()
        if isinstance(call, calls.Tick):
            self._search()
        return call

    def until(self, done, most=20_000):
        """The calls that it took."""
        made = []
        while not done():
            made.append(self.advance())
            assert len(made) < most, [vars(row.logged) for row in self.log.open.values()][:5]
        return made

    def _start(self):
        settings, capacity, on_device, on_host = self._shape
        self.pool = Pool(settings, capacity, Scheduler(capacity.pass_tokens), capacity.micro_batch_tokens)
        self.ranks = Ranks(on_device, on_host, lambda number: self.log.rows[f"request-{number}"].poison)
        self._transfers, self.crash_next = [], False
        self._search()

    def _search(self):
        for row in list(self.log.open.values()):
            self.tell(row)

    def _later(self, name, action):
        heapq.heappush(self._transfers, (self.now + self.delay(name), next(self._order), action))

    def _run(self, call):
        log, ranks = self.log, self.ranks
        match call:
            case calls.Wait():
                self.now = min([self.now + max(0, call.seconds), *(transfer[0] for transfer in self._transfers[:1])])
            case calls.Tick():
                return set(self.paused)
            case calls.Read():
                rows = [log.rows[request.id] for request in call.requests]
                return {row.logged.id: row.payload for row in rows if row.status != "cancelled"}
            case calls.Train():
                return [StorageError()] * len(call.queues) if self._swap_fails() else ranks.train(call.message)
            case calls.Step():
                return [StorageError() if self._swap_fails() else ranks.step(*step) for step in call.message.steps]
            case calls.Generate():
                return ranks.sample(call.message)
            case calls.Commit():
                return {ending.request.id for ending in call.endings if log.finish(ending)}
            case calls.CloseGap():
                raise AssertionError("every request is in the log, so a search must have found it")
            case calls.Locate(requests=[request]) if refusal := self._unsaved(request):
                self._later("", lambda: apply_transfer_end(self.pool, calls.Located(request, refusal), self.now))
            case calls.Locate(requests=[request]):
                name = request.adapter or request.payload.frozen.id
                start = self._locate(request)
                end = calls.Located(request, StorageError() if start.origin and self.store_fails() else start)
                self._later(name if start.origin else "", lambda: apply_transfer_end(self.pool, end, self.now))
            case calls.Create():
                self._later(call.name if call.start.origin else "", lambda: self._created(call))
            case calls.Fetch():
                self._later(call.copy.name, lambda: self._fetched(call.copy))
            case calls.Drop():
                ranks.delete(call.name)
            case calls.EndAdapter():
                log.end_adapter(call.queue.id, call.queue.failure)
            case calls.BeginWrite():
                return StorageError() if self.store_fails() else self._begin_write(call)
            case calls.Export():
                exported = calls.Exported(call.write, StorageError() if self.store_fails() else {})
                self._later("", lambda: apply_transfer_end(self.pool, exported, self.now))
            case calls.Confirm(requests=[request]):
                return self._publish(request, None, call.start)
            case calls.Publish():
                return (
                    StorageError() if self.store_fails() else self._publish(call.write.request, call.write, call.start)
                )
            case calls.Clear():
                self._later(call.write.queue.id, lambda: self._cleared(call.write))
        return None

    def _swap_fails(self):
        return self.store_fails() and self.store_fails()

    def _unsaved(self, request):
        save = request.kind == "sample" and self.log.rows.get(request.payload.frozen.save)
        if save and save.status != "succeeded":
            return UnavailableError() if save.status == "queued" else InvalidRequestError()
        return None

    def _locate(self, request):
        if request.kind == "sample":
            return Start(None, request.payload.frozen.location)
        if request.kind in STARTS:
            location = request.payload.location
            pending = bool(location and self.store[location].gradient)
            return Start(None, location, request.seq, gradient=Gradient(int(pending)))
        record = self.log.adapters[request.adapter]
        return Start(None, record.snapshot, record.snapshot_seq, self.log.to_replay(request.adapter))

    def _created(self, call):
        if call.start.origin and self.store_fails():
            apply_news(self.pool, self.ranks.news(created={call.name: StorageError()}), self.now)
            return
        self.ranks.add(call.name, self.store[call.start.origin] if call.start.origin else Model())
        apply_news(self.pool, self.ranks.news(created={call.name: None}), self.now)

    def _fetched(self, copy):
        if self.pool.copies.get(copy.name) is copy:
            error = StorageError() if self.store_fails() else None
            if not error:
                self.ranks.use(copy.name, "host")
            apply_news(self.pool, self.ranks.news(fetched={copy.name: error}), self.now)

    def _begin_write(self, call):
        queue, request, model = call.queue, call.request, self.ranks.use(call.queue.id)
        if request and request.kind == "save":
            if self.log.rows[request.id].poison:
                raise Crash
            write = Write(queue, request, checkpoint_id(request.id))
        else:
            write = Write(queue, request, f"{queue.id}/{next(self._order)}", seq=queue.applied)

        self.begun[write.location] = model

        def written():
            self.store[write.location] = model
            index = StorageError() if self.store_fails() else SimpleNamespace()
            apply_news(self.pool, self.ranks.news(saved={write.weights: index}), self.now)

        self.store.pop(write.location, None)
        self._later(queue.id, written)
        if call.freeze:
            assert write.location not in self.ranks.models
            self.ranks.add(write.location, model)
        return calls.Begun(write, write.location if call.freeze else None)

    def _publish(self, request, write, start):
        if request and self.log.rows[request.id].status == "cancelled":
            return JobCancelledError()
        if request is None:
            self.log.record_snapshot(write.queue.id, write.location, write.seq)
        elif start:
            self.log.record_snapshot(request.adapter, write and write.location, request.seq)
            self.log.finish(Ending(request, None, gradient=start.gradient))
        else:
            self.log.finish(Ending(request, self.store[write.location]))
        return None

    def _cleared(self, write):
        others = [name for name in self.store if name.startswith(f"{write.queue.id}/") and name != write.location]
        for name in others if write.published else [write.location]:
            self.store.pop(name, None)
        apply_transfer_end(self.pool, calls.Cleared(write), self.now)
