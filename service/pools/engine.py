"""Feeds one group of ranks from the log. When the ranks are lost it is thrown away, and a new one reads the log."""

import math
import time
from collections import Counter
from collections.abc import Iterable

from pissa_serve.clients.errors import PissaError, RankError
from pissa_serve.service.base.pool_plan import PoolPlan
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.lanes import FATAL_CRASHES, Lane, Ticket
from pissa_serve.service.pools.passes import Passes
from pissa_serve.service.pools.ranks import Ranks
from pissa_serve.service.pools.residence import Residence
from pissa_serve.service.pools.sampling import STEPS, Samplers, Sampling
from pissa_serve.service.pools.saves import Saves
from pissa_serve.service.pools.scheduler import Candidate, Scheduler
from pissa_serve.service.pools.snapshots import Snapshots
from pissa_serve.service.pools.writes import Writes
from pissa_serve.service.records.journal import Journal, Outcome

PASSES = ("forward", "forward_backward")
STEPS_PER_TENANT = 64
QUIET_SECONDS = 0.05
"""A pass with room left waits for more while requests keep coming this close together, at most as long as one takes."""


class Engine:
    def __init__(self, settings: Settings, plan: PoolPlan, ranks: Ranks, journal: Journal, micro_batch: int) -> None:
        self._pool, self._ranks, self._journal = plan.settings, ranks, journal
        self.writes, samplers = Writes(ranks), Samplers(ranks)
        self._snapshots = Snapshots(settings, plan.settings, journal, self.writes)
        self._residence = Residence(plan, ranks, journal, self._snapshots)
        self._saves = Saves(settings, plan, journal, self.writes, samplers)
        self._passes = Passes(ranks, journal, self._residence, micro_batch)
        self._sampling = Sampling(ranks, journal, samplers, self._passes.pass_tokens)
        self._scheduler = Scheduler(self._passes.pass_tokens)
        self._lanes: dict[str, Lane] = {}
        self._active: dict[str, Lane] = {}
        """Those with requests, the one served longest ago first."""
        self._last_arrival = self._pass_seconds = 0.0

    def resume(self) -> None:
        queued = self._journal.take()
        self._saves.discard_attempts(queued)
        self.add(queued)

    def add(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            self._last_arrival = time.monotonic()
            if ticket.kind != "sample":
                if (lane := self._lanes.get(ticket.adapter)) is None:
                    lane = Lane(ticket.adapter, ticket.tenant, self._journal.adapter(ticket.adapter).position)
                lane.add(ticket)
                self._lanes[lane.id] = self._active[lane.id] = lane
            elif ticket.crashes >= FATAL_CRASHES:
                self._journal.finish([Outcome(ticket, _fatal())])
            else:
                self._sampling.add(ticket)

    def release(self, adapter_id: str) -> None:
        if lane := self._lanes.get(adapter_id):
            lane.used = -math.inf

    def work(self) -> bool:
        """One round: the quick requests, and then one pass. False if there was nothing to do."""
        self._ranks.suspects = ()
        self.writes.poll()
        touched, passed = self._errands(), None
        if not self.writes.suspected:
            touched += self._steps()
            passed = self._pass()
        for lane in touched + (passed or []):
            self._snapshot_if_due(lane, leaving=False)
            if self._active.pop(lane.id, None) and lane.tickets:
                self._active[lane.id] = lane
        self._ranks.suspects = ()
        return bool(touched) or passed is not None

    @property
    def suspects(self) -> list[Ticket]:
        """The requests that the ranks are working on."""
        return [*self._ranks.suspects, *self.writes.tickets]

    @property
    def expecting(self) -> bool:
        """Whether something may become ready without a new request."""
        return self.writes.busy or any(lane.ready for lane in self._active.values())

    def tend(self) -> None:
        """What depends on the time alone."""
        moment = time.monotonic()
        for lane in list(self._lanes.values()):
            if lane.at_gap and moment - max(lane.used, lane.tickets[0].arrived) > self._pool.gap_seconds:
                self._journal.close_gap(lane)
            idle = not lane.tickets and (not lane.resident or moment - lane.used > self._pool.idle_seconds)
            self._snapshot_if_due(lane, leaving=idle)
            if idle and not (lane.writing or lane.unsaved_requests):
                self._residence.leave(lane)
                del self._lanes[lane.id]
            if not lane.tickets:
                self._active.pop(lane.id, None)
        self._ranks.suspects = ()
        self._sampling.tidy()
        self._saves.cancel_exports(moment)

    def drain(self) -> bool:
        """Finish what is being written and snapshot the rest, so that the next start replays nothing."""
        self._saves.cancel_exports(time.monotonic())
        self.writes.poll()
        for lane in self._lanes.values():
            self._snapshot_if_due(lane, leaving=True)
        return not self.writes.busy

    def close(self) -> None:
        self._saves.cancel_exports(math.inf)
        self.writes.close()

    def _errands(self) -> list[Lane]:
        """Each takes a call of its own, so a tenant gets one in a round."""
        served: dict[str, Lane] = {}
        for lane in self._active.values():
            if (ticket := lane.ready) and lane.tenant not in served and not _shares_a_call(lane, ticket):
                self._ranks.suspects = lane.waiting
                try:
                    done = self._errand(lane, ticket)
                except PissaError as error:
                    self._residence.fail(lane, ticket, error)
                    done = True
                if done:
                    served[lane.tenant] = lane
        return list(served.values())

    def _errand(self, lane: Lane, ticket: Ticket) -> bool:
        if ticket.kind == "delete":
            self._residence.delete(lane)
        elif ticket.kind == "skip":
            self._journal.finish([Outcome(ticket, None)])
            lane.pass_turn(ticket)
        elif ticket.crashes >= FATAL_CRASHES:
            raise _fatal()
        elif ticket.kind in ("create", "load"):
            if self.writes.crowded:
                return False
            self._residence.start(lane, ticket)
        elif not lane.resident:
            if lane.snapshotting:  # it would trim the requests that are about to be replayed
                return False
            self._residence.restore(lane)
        else:
            # A snapshot cannot pass a save, so a stream of saves must leave it a turn.
            self._snapshot_if_due(lane, leaving=False)
            return not self._snapshots.wanted(lane) and self._saves.begin(lane, ticket)
        return True

    def _steps(self) -> list[Lane]:
        lanes, counts = [], Counter[str]()
        for lane, _ in self._ready(("optim_step",)):
            counts[lane.tenant] += 1
            if counts[lane.tenant] <= STEPS_PER_TENANT:
                lanes.append(lane)
        lanes = [lane for lane in lanes if lane.suspected][:1] or lanes
        if lanes:
            self._ranks.suspects = [ticket for lane in lanes for ticket in lane.waiting]
            self._passes.step(lanes)
        return lanes

    def _pass(self) -> list[Lane] | None:
        candidates = [self._passes.candidate(lane, ticket) for lane, ticket in self._ready(PASSES)]
        candidates += [Candidate(None, tenant, "sample", 0, alone=True) for tenant in self._sampling.tenants]
        if not (chosen := self._scheduler.choose(candidates)):
            return None
        if not (lanes := [candidate.item for candidate in chosen if candidate.item]):
            self._scheduler.charge(chosen[0].tenant, self._sampling.turn(self._scheduler.lead), STEPS)
            return []
        if len(chosen) == len(candidates) and self._filling(chosen, lanes):
            return None
        served: Counter[str] = Counter()
        for candidate in chosen:
            served[candidate.tenant] += candidate.tokens
        self._ranks.suspects, start = [ticket for lane in lanes for ticket in lane.waiting], time.monotonic()
        self._passes.run(lanes)
        self._pass_seconds = time.monotonic() - start
        self._scheduler.charge(chosen[0].tenant, served)
        return lanes

    def _filling(self, chosen: list[Candidate[Lane | None]], lanes: list[Lane]) -> bool:
        moment, room = time.monotonic(), self._passes.pass_tokens - sum(candidate.tokens for candidate in chosen)
        if chosen[0].alone or room < chosen[0].tokens or moment - self._last_arrival > QUIET_SECONDS:
            return False
        if moment - min(lane.tickets[0].arrived for lane in lanes) > min(self._pass_seconds, 10 * QUIET_SECONDS):
            return False
        recent = moment - 1 - self._pass_seconds
        return any(not lane.tickets and lane.used > recent for lane in self._lanes.values())

    def _ready(self, kinds: tuple[str, ...]) -> list[tuple[Lane, Ticket]]:
        heads = ((lane, lane.ready) for lane in self._active.values())
        return [
            (lane, ticket) for lane, ticket in heads if ticket and ticket.kind in kinds and _shares_a_call(lane, ticket)
        ]

    def _snapshot_if_due(self, lane: Lane, leaving: bool) -> None:
        if self._snapshots.due(lane, leaving):
            self._ranks.suspects = lane.waiting
            self._snapshots.take(lane)


def _shares_a_call(lane: Lane, ticket: Ticket) -> bool:
    fatal = ticket.crashes >= FATAL_CRASHES and not ticket.replay
    return lane.resident and ticket.kind in (*PASSES, "optim_step") and not fatal


def _fatal() -> RankError:
    return RankError(
        f"The pool's ranks died, hung or ran out of memory {FATAL_CRASHES} times over this request, "
        "so it was given up. It has changed nothing."
    )
