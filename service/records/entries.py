"""What a coordinator reads from the log and writes to it, as plain values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.futures import Kind


@dataclass(eq=False)
class Logged:
    """A request in the log, without its payload."""

    id: str
    tenant: str
    adapter: str
    """Empty for sampling."""
    seq: int
    kind: Kind
    tokens: int
    crashes: int = 0
    shared_crashes: int = 0
    cancelled: bool = False
    replay: bool = False
    """It was answered before, and runs again only to rebuild its adapter."""
    failed: bool = False
    """Of a replay: it was a step that only dropped the gradient."""
    inherited: bool = False
    """It was accepted before the pool's last start, maybe with other settings or weights."""


class Gradient(NamedTuple):
    """What has been sent to an adapter since its last step."""

    passes: int = 0
    incomplete: bool = False
    """Whether a pass has failed, been cancelled or never arrived."""


class Standing(NamedTuple):
    """Where an adapter's answered requests have left it."""

    position: int
    gradient: Gradient


@dataclass(frozen=True)
class Ending:
    """A request's outcome, and what it changes in the records."""

    request: Logged
    result: Answer | PissaError | None
    changed: bool = False
    """Whether rebuilding the adapter needs it."""
    gradient: Gradient | None = None
    gradient_if_cancelled: Gradient | None = None
    """For the case that a cancel has reached the log first."""
    point: dict[str, Any] | None = None
    """For the adapter's history."""
    used: dict[str, int] | None = None
    """For the tenant's usage."""


def checkpoint_id(save_id: str) -> str:
    """It comes from the request, so that every attempt has the same."""
    return save_id.replace("request", "checkpoint")
