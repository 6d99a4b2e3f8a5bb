"""What a coordinator knows of the requests that wait. All of it can be rebuilt from the log."""

import bisect
import time
from dataclasses import dataclass, field
from typing import Any

from pissa_serve.clients.schemas.futures import Kind

FATAL_CRASHES = 2


@dataclass(eq=False)
class Ticket:
    id: str
    tenant: str
    adapter: str
    """Empty for sampling."""
    seq: int
    kind: Kind
    tokens: int
    crashes: int
    replay: bool
    """It was answered before, and runs again only to rebuild its adapter."""
    arrived: float = field(default_factory=time.monotonic)
    work: Any = None
    """Its payload, and how far it has come. That is read when its turn comes, so a long queue takes little memory."""


@dataclass(eq=False)
class Lane:
    """One adapter's requests, in their order."""

    id: str
    tenant: str
    position: int
    """The highest sequence number whose turn has passed."""
    tickets: list[Ticket] = field(default_factory=list)
    resident: bool = False
    """Whether the ranks hold the adapter, in any tier."""
    applied: int = 0
    """The last request that the ranks' copy reflects."""
    saves: int = 0
    """Checkpoints being written. A snapshot must not pass them: after a crash they are made again by replay."""
    snapshotting: bool = False
    loading: bool = False
    """Stored weights are in place, but no snapshot holds them yet."""
    unsaved_requests: int = 0
    unsaved_seconds: float = 0.0
    snapshot_after: float = 0.0
    used: float = field(default_factory=time.monotonic)

    def add(self, ticket: Ticket) -> None:
        bisect.insort(self.tickets, ticket, key=lambda each: each.seq)

    @property
    def writing(self) -> bool:
        return bool(self.saves or self.snapshotting)

    @property
    def at_gap(self) -> bool:
        return bool(self.tickets) and self.tickets[0].seq > self.position + 1

    @property
    def ready(self) -> Ticket | None:
        """The request whose turn it is."""
        if not self.tickets or self.loading or self.at_gap:
            return None
        return None if self.writing and self.tickets[0].kind in ("load", "delete") else self.tickets[0]

    @property
    def waiting(self) -> list[Ticket]:
        """The first request that has no answer yet, if any. Whatever goes wrong on the way to it is its failure."""
        return next(([ticket] for ticket in self.tickets if not ticket.replay), [])

    @property
    def suspected(self) -> bool:
        return any(ticket.crashes for ticket in self.waiting)

    def pass_turn(self, ticket: Ticket, changed: bool = False, seconds: float = 0.0) -> None:
        self.tickets.remove(ticket)
        self.position, self.used = max(self.position, ticket.seq), time.monotonic()
        if changed:
            self.applied = ticket.seq
            self.unsaved_requests += 1
            self.unsaved_seconds += seconds

    def forget_state(self) -> None:
        """The ranks' copy is gone."""
        self.resident, self.unsaved_requests, self.unsaved_seconds = False, 0, 0.0
        self.tickets = [ticket for ticket in self.tickets if not ticket.replay]
        for ticket in self.tickets:
            ticket.work = None
