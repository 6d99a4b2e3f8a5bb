"""Feeds one group of ranks from the log. When the ranks are lost it is thrown away, and a new one reads the log."""

import time
from collections.abc import Sequence
from dataclasses import replace

from pissa_serve.actors.models.branching import can_branch
from pissa_serve.actors.training.calls import Peek
from pissa_serve.clients.errors import ArtifactError, NotFoundError, PissaError
from pissa_serve.service.base.logs import logger
from pissa_serve.service.base.pool_plan import PoolPlan
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools import meters
from pissa_serve.service.pools.inbox import Cancelled, Inbox, Released
from pissa_serve.service.pools.planning import arrivals, calls
from pissa_serve.service.pools.planning.blame import to_blame
from pissa_serve.service.pools.planning.outcomes import apply, apply_news, apply_transfer_end
from pissa_serve.service.pools.planning.planner import next_call
from pissa_serve.service.pools.planning.scheduler import Scheduler
from pissa_serve.service.pools.planning.state import Capacity, Pool, Request
from pissa_serve.service.pools.ranks import Ranks
from pissa_serve.service.pools.runner import Runner
from pissa_serve.service.pools.watchers import Watchers
from pissa_serve.service.records.entries import Logged
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.notices import Accepted


class Engine:
    def __init__(self, settings: Settings, plan: PoolPlan, ranks: Ranks, journal: Journal, micro_batch: int) -> None:
        layout, budgets = plan.facts.layout, ranks.budgets
        micro_batches, cache_tokens = layout.dp * (2 * layout.pp - 1), layout.dp * budgets.cache_tokens
        capacity = Capacity(budgets.micro_batch_tokens, micro_batches, cache_tokens, can_branch(plan.architecture))
        self.pool = Pool(plan.settings, capacity, Scheduler(capacity.pass_tokens), micro_batch)
        self.inbox, self.watchers = Inbox(), Watchers()
        self._ranks, self._journal = ranks, journal
        self._runner = Runner(settings, plan, ranks, journal, self.inbox)
        self._call: calls.Call | None = None

    def resume(self) -> None:
        self._search_log()
        self._runner.writes.discard_attempts(self.pool.requests.values())

    def advance(self) -> calls.Call:
        """Decide, call, apply."""
        self._read_inbox()
        start = time.monotonic()
        self._call = call = next_call(self.pool, start)
        meters.observe_call(self.pool, call, start)
        outcome = self._runner.run(call)
        now = time.monotonic()
        apply(self.pool, call, outcome, now - start, now)
        self._take_news(now)
        self._call = None
        if isinstance(call, calls.Tick):
            self.pool.scheduler.weights = self._journal.weights()
            self._search_log()
        elif isinstance(call, calls.Generate):
            self.watchers.inform(self.pool.samplings.running, lambda heard: self._ranks.send(Peek(heard)))
        return call

    @property
    def running(self) -> list[Request]:
        """The requests to blame if the ranks are lost now."""
        return to_blame(self.pool, self._call)

    def close(self) -> None:
        self._runner.close()

    def _take_news(self, now: float) -> None:
        for news in self._ranks.take_news():
            for location, saved in news.saved.items():
                if isinstance(saved, PissaError):
                    logger.error("Writing %s failed: %s", location, saved)
            created = {name: error and self._explained(error) for name, error in news.created.items()}
            apply_news(self.pool, replace(news, created=created), now)

    def _explained(self, error: PissaError) -> PissaError:
        """Files that are not found are no request's fault while the whole store is missing."""
        try:
            self._runner.writes.check_store()
        except PissaError as missing:
            return missing if isinstance(error, NotFoundError | ArtifactError) else error
        return error

    def _read_inbox(self) -> None:
        pool, now, unknown = self.pool, time.monotonic(), []
        self._take_news(now)
        for letter in self.inbox.take():
            match letter:
                case Accepted() if letter.id in pool.requests:
                    pass
                case Accepted(id, tenant, str(adapter), int(seq), kind, tokens) if adapter in pool.queues:
                    if seq > pool.queues[adapter].position:  # otherwise a search has found it, and it has run
                        arrivals.arrive(pool, Logged(id, tenant, adapter, seq, kind, tokens), now, letter.payload)
                case Accepted():
                    unknown.append(letter.id)
                case Cancelled(request_id) if request_id in pool.requests:
                    arrivals.cancel(pool, pool.requests[request_id])
                case Cancelled(request_id):
                    unknown.append(request_id)
                case Released(adapter_id):
                    arrivals.release(pool, adapter_id)
                case calls.Located(request, PissaError() as error):
                    apply_transfer_end(pool, calls.Located(request, self._explained(error)), now)
                case calls.Exported(write, PissaError() as error):
                    apply_transfer_end(pool, calls.Exported(write, self._explained(error)), now)
                case _:
                    apply_transfer_end(pool, letter, now)
        self._take(unknown)

    def _search_log(self) -> None:
        found = self._journal.open_requests()
        for request_id, cancelled in found.items():
            if cancelled and request_id in self.pool.requests:
                arrivals.cancel(self.pool, self.pool.requests[request_id])
        self._take(list(found))

    def _take(self, ids: Sequence[str]) -> None:
        """Those that are new to the pool, as the log has them."""
        pool, now = self.pool, time.monotonic()
        new = self._journal.requests([each for each in dict.fromkeys(ids) if each not in pool.requests])
        unopened = {each.adapter: each.tenant for each in new if each.adapter and each.adapter not in pool.queues}
        for adapter_id, standing in self._journal.standings(list(unopened)).items():
            arrivals.open_queue(pool, adapter_id, unopened[adapter_id], standing, now)
        for logged in new:
            arrivals.arrive(pool, logged, now)
