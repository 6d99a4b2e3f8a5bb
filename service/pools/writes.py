"""Work that goes on beside training. Whatever follows it runs on the coordinator's own thread."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import PissaError
from pissa_serve.service.pools.lanes import Ticket
from pissa_serve.service.pools.ranks import Ranks

MAX_WRITES = 8
"""Each holds a copy of its adapter in host memory."""
KEPT_FOR_SNAPSHOTS = 2
Then = Callable[[CheckpointIndex | PissaError], None]


class Writes:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._writing: deque[tuple[str, Then, Sequence[Ticket]]] = deque()
        self._jobs: dict[Future[Any], Callable[[Future[Any]], None]] = {}
        self._cleaner = ThreadPoolExecutor(2)

    @property
    def full(self) -> bool:
        return len(self._writing) >= MAX_WRITES

    @property
    def crowded(self) -> bool:
        """Whether a write that a request asks for must wait."""
        return self.full or self.suspected or len(self.tickets) >= MAX_WRITES - KEPT_FOR_SNAPSHOTS

    @property
    def suspected(self) -> bool:
        """Whether one was under way at a crash before. It goes on alone, so that nobody shares a second blame."""
        return any(ticket.crashes for ticket in self.tickets)

    @property
    def tickets(self) -> list[Ticket]:
        """The requests that the ranks are writing for."""
        return [ticket for _, _, tickets in self._writing for ticket in tickets]

    @property
    def busy(self) -> bool:
        return bool(self._writing or self._jobs)

    def begin(self, adapter: str, location: str, optimizer: bool, then: Then, tickets: Sequence[Ticket]) -> None:
        """Copy the adapter as it is now. It is free to change when this returns."""
        try:
            self._ranks.call("begin_save", adapter, location, optimizer)
        except PissaError as error:
            then(error)
        else:
            self._writing.append((location, then, tickets))

    def after(self, job: Future[Any], then: Callable[[Future[Any]], None]) -> None:
        self._jobs[job] = then

    def clear(self, location: str, then: Callable[[], None] = lambda: None) -> None:
        """A failure costs only space."""
        self.after(self._cleaner.submit(lambda: open_store(location).clear()), lambda _: then())

    def poll(self) -> None:
        while self._writing:
            location, then, self._ranks.suspects = self._writing[0]
            try:
                written = self._ranks.call("finish_save", location, False)
            except PissaError as error:
                written = error
            if written is None:
                break
            self._writing.popleft()
            then(written)
        self._ranks.suspects = ()
        for job in [job for job in self._jobs if job.done()]:
            self._jobs.pop(job)(job)

    def close(self) -> None:
        """Waits, since the next ranks may write where a cleaner is at work."""
        self._cleaner.shutdown(cancel_futures=True)
