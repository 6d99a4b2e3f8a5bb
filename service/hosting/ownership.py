"""Holds the database and the store for as long as a server runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pissa_serve.clients.errors import ConflictError
from pissa_serve.service.base.background import logged
from pissa_serve.service.base.logs import logger
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import Marker, read_marker, write_marker
from pissa_serve.service.hosting import store_claim
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.database_lock import DatabaseLock

CHECK_SECONDS = 1.0
LEAVE_SECONDS = 5.0


@contextmanager
def owning(
    settings: Settings, database: Database, holder: str, on_lost: Callable[[ConflictError], None]
) -> Iterator[None]:
    """It also migrates the database. If another server takes over, `on_lost` is called on a thread of its own."""
    with DatabaseLock(database) as lock:
        database.migrate()
        keeper = _Keeper(settings, lock, store_claim.claim_store(settings, database, holder), on_lost)
        threads = [threading.Thread(target=work, daemon=True) for work in (keeper.keep_lock, keeper.keep_store)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            keeper.leaving.set()
            for thread in threads:
                if thread is not threading.current_thread():
                    thread.join(LEAVE_SECONDS)


class _Keeper:
    """Two threads, since the database and the store can each stall while the other must still be kept."""

    def __init__(
        self, settings: Settings, lock: DatabaseLock, marker: Marker, on_lost: Callable[[ConflictError], None]
    ) -> None:
        self._settings, self._lock, self._marker, self._on_lost = settings, lock, marker, on_lost
        self.leaving = threading.Event()

    def keep_lock(self) -> None:
        """A server that gets the lock meanwhile is refused by the store's beat, and lets go again."""
        while not self.leaving.wait(CHECK_SECONDS):
            self._lock.renew()

    def keep_store(self) -> None:
        while not self.leaving.wait(store_claim.BEAT_SECONDS):
            with logged("store's keeper"):
                self._beat(time.time_ns())
        with logged("next start"):
            if (found := read_marker(self._settings)) and found.token == self._marker.token:
                write_marker(self._settings, found.model_copy(update={"beat": None}))

    def _beat(self, beat: int) -> None:
        store = self._settings.store_location
        if (found := read_marker(self._settings)) is None:
            logger.error("The store at %s is missing. Work that needs it waits.", store)
        elif found.token == self._marker.token:
            write_marker(self._settings, found.model_copy(update={"beat": beat}))
        else:
            self.leaving.set()
            self._on_lost(ConflictError(f"Another server, on {found.database}, has taken over the store at {store}."))
