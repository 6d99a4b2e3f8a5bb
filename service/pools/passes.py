"""Runs forward and backward passes and optimizer steps, many adapters to a call."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from pissa_serve.actors.models.packing import fill
from pissa_serve.actors.training.orders import Work
from pissa_serve.clients.errors import InvalidRequestError, PissaError, RankMemoryError
from pissa_serve.clients.schemas.training import PassResult
from pissa_serve.service.pools import meters
from pissa_serve.service.pools.lanes import Lane, Ticket
from pissa_serve.service.pools.ranks import Ranks, RanksLost
from pissa_serve.service.pools.residence import Residence
from pissa_serve.service.pools.scheduler import Candidate
from pissa_serve.service.records.journal import Journal, Outcome


@dataclass
class _Progress:
    """A request is cut by its own sizes alone, so that its sums do not depend on who else is waiting."""

    pieces: deque[Work]
    weight: float
    """The sum of its tokens' absolute weights."""
    results: list[PassResult] = field(default_factory=list)
    seconds: float = 0.0


class SmallerBatches(Exception):
    """The ranks ran out of memory on a pass that can be cut finer. No request is to blame."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"A rank ran out of memory. Micro-batches now hold {tokens:,} tokens.")
        self.tokens = tokens


class Passes:
    def __init__(self, ranks: Ranks, journal: Journal, residence: Residence, micro_batch_tokens: int) -> None:
        self._ranks, self._journal, self._residence, self._micro = ranks, journal, residence, micro_batch_tokens
        layout = ranks.settings.layout
        # Enough micro-batches to keep every replica and pipeline stage at work.
        self.pass_tokens = ranks.budgets.micro_batch_tokens * layout.dp * (2 * layout.pp - 1)

    def candidate(self, lane: Lane, ticket: Ticket) -> Candidate[Lane | None]:
        if ticket.work is None and ticket.tokens > self.pass_tokens:
            ticket.work = self._cut(lane, ticket)
        tokens = _tokens(ticket.work.pieces[0]) if ticket.work else ticket.tokens
        alone = not self._ranks.settings.mixing or lane.suspected
        return Candidate(lane, lane.tenant, ticket.kind, tokens, alone)

    def run(self, lanes: Sequence[Lane]) -> None:
        """The next piece of each lane's first request."""
        tickets = [lane.tickets[0] for lane in lanes]
        for lane, ticket in zip(lanes, tickets, strict=True):
            ticket.work = ticket.work or self._cut(lane, ticket)
        works: list[Work] = [ticket.work.pieces.popleft() for ticket in tickets]
        backward, start = tickets[0].kind == "forward_backward", time.monotonic()
        tokens = sum(map(_tokens, works))
        meters.batch_fill.observe(min(1, tokens / self.pass_tokens))
        for ticket, work in zip(tickets, works, strict=True):
            if work.first and not ticket.replay:
                meters.queue_wait.observe(start - ticket.arrived)
        results = self._call(works, backward)
        seconds, ended = time.monotonic() - start, []
        for lane, ticket, work, result in zip(lanes, tickets, works, results, strict=True):
            progress = ticket.work
            progress.seconds += seconds * _tokens(work) / tokens
            if isinstance(result, PissaError):
                self._residence.fail(lane, ticket, result)
                continue
            progress.results.append(result)
            if work.last:
                whole = _joined(progress.results)
                point = {"loss": whole.loss, "weight": progress.weight} if backward else None
                used = {"trained_tokens" if backward else "forward_tokens": ticket.tokens}
                ended.append(Outcome(ticket, whole, changed=backward, point=point, used=used))
                lane.pass_turn(ticket, backward, progress.seconds)
        self._journal.finish(ended)

    def step(self, lanes: Sequence[Lane]) -> None:
        tickets = [lane.tickets[0] for lane in lanes]
        steps = [(ticket.adapter, self._journal.payload(ticket)) for ticket in tickets]
        ended = []
        for lane, ticket, result in zip(lanes, tickets, self._ranks.call("step", steps), strict=True):
            # A step that refuses its gradient drops it, and so changes the adapter too.
            if isinstance(result, PissaError) and not isinstance(result, InvalidRequestError):
                self._residence.fail(lane, ticket, result)
                continue
            values = None if isinstance(result, PissaError) else {"step": result.step}
            ended.append(Outcome(ticket, result, changed=True, adapter=values, point=dict(result) if values else {}))
            lane.pass_turn(ticket, changed=True)
        self._journal.finish(ended)

    def _call(self, works: Sequence[Work], backward: bool) -> list[PassResult | PissaError]:
        try:
            results: list[PassResult | PissaError] = self._ranks.call("run", works, backward, self._micro)
        except RanksLost as lost:
            held = min(self._micro, sum(map(_tokens, works)))
            longest = max(len(datum.tokens) for work in works for datum in work.data)
            if isinstance(lost.cause, RankMemoryError) and held > longest:
                raise SmallerBatches(max(self._micro // 4, longest)) from lost
            raise
        return results

    def _cut(self, lane: Lane, ticket: Ticket) -> _Progress:
        request = self._journal.payload(ticket)
        adapter = None if getattr(request, "reference", False) else lane.id
        sizes = [len(datum.tokens) for datum in request.data]
        groups = fill(range(len(sizes)), sizes, self.pass_tokens)
        pieces = (
            Work(adapter, [request.data[i] for i in group], request.loss, group is groups[0], group is groups[-1])
            for group in groups
        )
        weight = sum(sum(map(abs, datum.weights)) if datum.weights else len(datum.tokens) for datum in request.data)
        return _Progress(deque(pieces), weight)


def _tokens(work: Work) -> int:
    return sum(len(datum.tokens) for datum in work.data)


def _joined(results: Sequence[PassResult]) -> PassResult:
    logprobs = [row for result in results for row in result.logprobs]
    return PassResult.model_construct(loss=math.fsum(result.loss for result in results), logprobs=logprobs)
