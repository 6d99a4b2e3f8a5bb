"""Waits for requests to end, many to a call."""

import math
import time
from collections.abc import Sequence

from pissa_serve.clients.errors import PissaError, TooManyRequestsError, UnavailableError, WaitTimeoutError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.futures import MAX_WAIT_SECONDS, MAX_WAITED_FUTURES
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.clients.sdk.exchange import BINARY, parse_binary, send
from pissa_serve.clients.sdk.flows import Awaiting, Blocking, Flow
from pissa_serve.clients.sdk.tickets import EndedReceipt, Ticket

RETRY_SECONDS = 0.5
LAST_LOOK_SECONDS = 0.01
"""Only a look that waits is told why a request cannot run, and a timeout should end with that reason."""
FUTURES_PER_LOOK = 64
"""A look at fewer is filled up with the client's other futures, whose results will be asked for next."""
SHARED_FROM_SECONDS = 1.0
"""A shorter wait has a request of its own: in a shared one, its time could be up before the first answer."""


class _News(Answer):
    futures: list[EndedReceipt]
    errors: dict[str, Problem]


def wait_for(transport: Blocking | Awaiting, tickets: Sequence[Ticket], timeout: float | None) -> Flow[None]:
    """Until all have ended. An outage is borne until the timeout, or without one for the client's patience."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    for ticket in tickets:
        ticket.note(None)
    with transport.uncollected.watching(tickets):
        while waiting := [ticket for ticket in tickets if not ticket.ended]:
            asked = waiting[:MAX_WAITED_FUTURES]
            least = LAST_LOOK_SECONDS if any(ticket.trouble for ticket in asked) else 0
            yield from _await_news(transport, asked, max(least, deadline - time.monotonic()))
            left, now = [ticket for ticket in asked if not ticket.ended], time.monotonic()
            for ticket in left:
                limit = (ticket.troubled_since or now) + transport.retries.patience if timeout is None else deadline
                passing = isinstance(ticket.trouble, UnavailableError | TooManyRequestsError)
                if ticket.trouble and (not passing or now >= limit):
                    raise ticket.trouble
            if len(left) == len(asked) and now >= deadline:
                raise WaitTimeoutError(f"{left[0].id} has not ended after {timeout:g} s.")
            if any(ticket.trouble for ticket in left):
                yield RETRY_SECONDS


def look(transport: Blocking | Awaiting, tickets: Sequence[Ticket], seconds: float) -> Flow[None]:
    """One request, which is answered as soon as any has ended. What it learns, good or bad, is left in the tickets."""
    uncollected = transport.uncollected
    others = uncollected.unwatched(max(0, FUTURES_PER_LOOK - len(tickets)))
    asked = {ticket.id: ticket for ticket in (*tickets, *others)}
    wait = max(0, min(seconds, MAX_WAIT_SECONDS, (transport.http.timeout.read or math.inf) / 2))
    body, headers = {"ids": list(asked), "wait": round(wait, 3)}, {"Accept": BINARY}
    try:
        with uncollected.watching(others):
            response = yield from send(transport, "POST", "/v1/futures/wait", protocol=2, json=body, headers=headers)
        news = parse_binary(_News, response)
    except PissaError as error:
        for ticket in tickets:
            ticket.note(error)
        return
    endings = {ended.id: ended for ended in news.futures}
    for ticket in asked.values():
        problem = news.errors.get(ticket.id)
        ticket.ended = ticket.ended or endings.get(ticket.id)
        ticket.note(problem.as_error() if problem else None)
        if ticket.ended or problem:  # a problem would cut every later wait short
            uncollected.discard(ticket)


def _await_news(transport: Blocking | Awaiting, tickets: Sequence[Ticket], seconds: float) -> Flow[None]:
    if isinstance(transport, Blocking) or seconds < SHARED_FROM_SECONDS:
        yield from look(transport, tickets, seconds)
        return
    for ticket in tickets:
        ticket.trouble = None
    # It is cut off at its limit, even in the middle of an answer, so it leaves time for a look of one's own.
    limit = None if math.isinf(seconds) else seconds - SHARED_FROM_SECONDS / 2
    yield transport.shared_waits.wait(tickets, limit, lambda group: transport.run(look(transport, group, math.inf)))
