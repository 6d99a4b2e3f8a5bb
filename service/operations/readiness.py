"""Whether the database takes writes. One that is full or read-only still answers queries."""

import os
import threading
import time

from sqlalchemy import delete, insert
from sqlalchemy.exc import SQLAlchemyError

from pissa_serve.clients.errors import UnavailableError
from pissa_serve.service.base.logs import logger
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.tables import ProbeRow, new_id

PROBE_BYTES = 2**16
"""A few bytes would still fit into some page of a database that can take no request."""
FRESH_SECONDS = 1.0


class WriteProbe:
    """It needs no key, so however often it is asked, one thread writes, at most once a second."""

    def __init__(self, database: Database) -> None:
        self._database, self._turn = database, threading.Lock()
        self._writable, self._fresh_until = False, 0.0

    def check(self) -> None:
        if self._turn.acquire(timeout=FRESH_SECONDS):
            try:
                if time.monotonic() >= self._fresh_until:
                    self._writable = self._write()
                    self._fresh_until = time.monotonic() + FRESH_SECONDS
            finally:
                self._turn.release()
        if not self._writable:
            raise UnavailableError("The server cannot write to its database, which is away, full or read-only.")

    def _write(self) -> bool:
        row = insert(ProbeRow).values(id=new_id("probe"), filler=os.urandom(PROBE_BYTES))
        try:
            for statement in (row, delete(ProbeRow)):
                with self._database.connection() as connection:
                    connection.execute(statement)
        except SQLAlchemyError as error:
            logger.error("The database takes no writes: %s", getattr(error, "orig", error))
            return False
        return True
