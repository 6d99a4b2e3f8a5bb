"""What the API and a pool's coordinator tell each other about the log. Both could read it there, only later."""

from typing import NamedTuple

from pissa_serve.clients.schemas.futures import FutureStatus, Kind

INLINE_BYTES = 2**16
"""A payload or a result up to this size travels with its notice."""


class Accepted(NamedTuple):
    """A request that has been committed to the log."""

    id: str
    tenant: str
    adapter: str | None
    seq: int | None
    kind: Kind
    tokens: int
    generation: int
    """That of its pool when it was accepted."""
    payload: bytes | None
    """None: it is too large, and must be read from the log."""


class Ended(NamedTuple):
    """A request whose outcome has been committed to the log."""

    id: str
    status: FutureStatus | None = None
    """None: the outcome must be read from the log."""
    error: dict[str, str] | None = None
    result: bytes | None = None
