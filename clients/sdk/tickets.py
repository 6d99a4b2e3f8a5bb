"""What a client knows of the requests whose outcomes it may yet be asked for."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.futures import Receipt


class EndedReceipt(Receipt):
    result: dict[str, Any] | None = None


class Ticket:
    """A future's state."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self.ended: EndedReceipt | None = None
        self.trouble: PissaError | None = None
        """Why the last look could not tell whether it has ended."""
        self.troubled_since: float | None = None
        self.watchers = 0

    def note(self, trouble: PissaError | None) -> None:
        self.trouble = trouble
        self.troubled_since = None if trouble is None else self.troubled_since or time.monotonic()


class Uncollected:
    """Oldest first. A future that its owner has dropped is forgotten, so its result is never fetched."""

    def __init__(self) -> None:
        self._tickets: WeakValueDictionary[str, Ticket] = WeakValueDictionary()
        self._lock = threading.Lock()

    def add(self, ticket: Ticket) -> None:
        with self._lock:
            self._tickets[ticket.id] = ticket

    def discard(self, ticket: Ticket) -> None:
        with self._lock:
            self._tickets.pop(ticket.id, None)

    def unwatched(self, limit: int) -> list[Ticket]:
        """Those that nobody waits for. Asking for the others too would wake every waiter at each one's end."""
        with self._lock:
            return list(islice((ticket for ticket in self._tickets.values() if not ticket.watchers), limit))

    @contextmanager
    def watching(self, tickets: Sequence[Ticket]) -> Iterator[None]:
        self._count(tickets, 1)
        try:
            yield
        finally:
            self._count(tickets, -1)

    def _count(self, tickets: Sequence[Ticket], change: int) -> None:
        with self._lock:
            for ticket in tickets:
                ticket.watchers += change
