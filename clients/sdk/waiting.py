"""Waits for requests to end, many to a call."""

import math
import time
from collections.abc import Sequence

from pissa_serve.clients.errors import PissaError, TooManyRequestsError, UnavailableError, WaitTimeoutError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.futures import MAX_WAIT_SECONDS, MAX_WAITED_FUTURES
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.clients.sdk.claims import Claim, Ended
from pissa_serve.clients.sdk.exchange import BINARY, parse_binary, send
from pissa_serve.clients.sdk.flows import Awaiting, Blocking, Flow

RETRY_SECONDS = 0.5
FUTURES_PER_LOOK = 64
"""A look at fewer is filled up with the client's other futures, whose results will be asked for next."""
SHARED_FROM_SECONDS = 1.0
"""A shorter wait has a request of its own: in a shared one, its time could be up before the first answer."""


class _News(Answer):
    futures: list[Ended]
    errors: dict[str, Problem]


def wait_for(transport: Blocking | Awaiting, claims: Sequence[Claim], timeout: float | None) -> Flow[None]:
    """Until all have ended. An outage is borne until the timeout, or without one for the client's patience."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    for claim in claims:
        claim.note(None)
    with transport.uncollected.watching(claims):
        while waiting := [claim for claim in claims if not claim.ended]:
            asked = waiting[:MAX_WAITED_FUTURES]
            yield from _await_news(transport, asked, deadline - time.monotonic())
            left, now = [claim for claim in asked if not claim.ended], time.monotonic()
            for claim in left:
                limit = (claim.troubled_since or now) + transport.retries.patience if timeout is None else deadline
                passing = isinstance(claim.trouble, UnavailableError | TooManyRequestsError)
                if claim.trouble and (not passing or now >= limit):
                    raise claim.trouble
            if len(left) == len(asked) and now >= deadline:
                raise WaitTimeoutError(f"{left[0].id} has not ended after {timeout:g} s.")
            if any(claim.trouble for claim in left):
                yield RETRY_SECONDS


def look(transport: Blocking | Awaiting, claims: Sequence[Claim], seconds: float) -> Flow[None]:
    """One request, which is answered as soon as any has ended. What it learns, good or bad, is left in the claims."""
    uncollected = transport.uncollected
    others = uncollected.unwatched(max(0, FUTURES_PER_LOOK - len(claims)))
    asked = {claim.id: claim for claim in (*claims, *others)}
    wait = max(0, min(seconds, MAX_WAIT_SECONDS, (transport.http.timeout.read or math.inf) / 2))
    options = {"json": {"ids": list(asked), "wait": round(wait, 3)}, "headers": {"Accept": BINARY}}
    try:
        with uncollected.watching(others):
            response = yield from send(transport, "POST", "/v1/futures/wait", protocol=2, **options)
        news = parse_binary(_News, response)
    except PissaError as error:
        for claim in claims:
            claim.note(error)
        return
    endings = {ended.id: ended for ended in news.futures}
    for claim in asked.values():
        problem = news.errors.get(claim.id)
        claim.ended = claim.ended or endings.get(claim.id)
        claim.note(problem.as_error() if problem else None)
        if claim.ended or problem:  # a problem would cut every later wait short
            uncollected.discard(claim)


def _await_news(transport: Blocking | Awaiting, claims: Sequence[Claim], seconds: float) -> Flow[None]:
    if isinstance(transport, Blocking) or seconds < SHARED_FROM_SECONDS:
        yield from look(transport, claims, seconds)
        return
    for claim in claims:
        claim.trouble = None
    limit = None if math.isinf(seconds) else seconds
    yield transport.shared_waits.wait(claims, limit, lambda group: transport.run(look(transport, group, math.inf)))
