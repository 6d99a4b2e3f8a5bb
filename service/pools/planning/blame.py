"""Finds the request that brings the ranks down, without failing any that only ran beside it.

A crash counts against a request only if it ran alone. One that it shared makes it a suspect, which runs alone.
"""

from collections.abc import Iterable

from pissa_serve.service.pools.planning.calls import Call
from pissa_serve.service.pools.planning.state import Pool, Request

FATAL_CRASHES = 2


def is_suspect(request: Request) -> bool:
    """Sampling alone is many times slower, so it shares a batch once more: most crashes are no request's doing."""
    return bool(request.crashes) or request.shared_crashes >= (2 if request.kind == "sample" else 1)


def any_suspect(requests: Iterable[Request]) -> bool:
    return any(map(is_suspect, requests))


def is_given_up(request: Request) -> bool:
    return request.crashes >= FATAL_CRASHES and not request.replay


def in_transfers(pool: Pool) -> list[Request]:
    """The requests that the ranks are reading or writing for, beside their calls."""
    reading = [copy.request for copy in pool.creating]
    writing = [write.request for write in pool.writes if write.stage == "writing"]
    return [request for request in reading + writing if request]


def to_blame(pool: Pool, call: Call | None) -> list[Request]:
    """Those that were running, if the ranks are lost during this call or between two."""
    running = [*(call.requests if call else ()), *in_transfers(pool)]
    return [request for request in dict.fromkeys(running) if not request.replay]
