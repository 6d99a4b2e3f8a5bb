"""Keeps other servers off a database: each would take the other's running jobs for lost."""

import fcntl
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from sqlalchemy import BigInteger, Connection, func, literal, select
from sqlalchemy.exc import SQLAlchemyError

from pissa_serve.clients.errors import ConflictError, PissaError, UnavailableError
from pissa_serve.service.base.logs import logger
from pissa_serve.service.records.database import Database

_KEY = 2**32  # above those that names give


class DatabaseLock:
    """It ends with its process, however that does. On PostgreSQL it also ends when the database restarts."""

    def __init__(self, database: Database) -> None:
        self._database, self._held = database, ExitStack()
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def renew(self) -> None:
        """Take it again if it has been lost and is free."""
        if self._database.is_sqlite:
            return
        if self._connection is not None:
            with suppress(SQLAlchemyError):
                self._connection.scalar(select(1))
                return
            logger.error("The connection that held the database's lock is gone. The lock will be taken again.")
            self._held.close()
            self._connection = None
        with suppress(PissaError):
            self._take()
            logger.warning("The database's lock is held again.")

    def _take(self) -> None:
        with ExitStack() as stack:
            if not (self._lock_file(stack) if self._database.is_sqlite else self._lock_session(stack)):
                raise ConflictError(
                    f"Another server is using the database {self._database.engine.url.database}. "
                    "For more API processes, set api_replicas."
                )
            self._held = stack.pop_all()

    def _lock_file(self, stack: ExitStack) -> bool:
        try:
            file = stack.enter_context(Path(f"{self._database.address}.lock").open("a"))  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise UnavailableError(f"Cannot open the database {self._database.address}: {error.strerror}.") from None
        return True

    def _lock_session(self, stack: ExitStack) -> bool:
        with self._database.opening():
            connection = self._database.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
            stack.callback(connection.close)
            stack.callback(connection.invalidate)  # so that it does not go back to the pool with the lock
            if connection.scalar(select(func.pg_try_advisory_lock(literal(_KEY, BigInteger)))):
                self._connection = connection
        return self._connection is not None
