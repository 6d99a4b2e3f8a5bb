"""The connection to SQLite or PostgreSQL, and the schema's migrations."""

import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, BigInteger, Select, create_engine, event, func, literal, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.orm import Session, sessionmaker

from pissa_serve.clients.errors import InvalidRequestError, NotFoundError, UnavailableError
from pissa_serve.service.principal import Principal
from pissa_serve.service.records.tables import Record, visible
from pissa_serve.service.redaction import redact
from pissa_serve.service.settings import Settings


class Database:
    def __init__(self, settings: Settings) -> None:
        default = URL.create("sqlite", database=str(settings.data_dir / "pissa.db"))
        url = settings.database_url.get_secret_value() if settings.database_url else default
        try:
            self.engine = create_engine(url, pool_pre_ping=True, hide_parameters=True)
        except ImportError as error:
            raise InvalidRequestError(f"database_url needs the package {error.name}: install it.") from None
        except (SQLAlchemyError, ValueError):
            raise InvalidRequestError(
                "database_url is not a URL such as postgresql+psycopg://USER@HOST/NAME."
            ) from None
        if self.engine.dialect.name == "sqlite":
            if self.engine.url.database in (None, "", ":memory:"):
                raise InvalidRequestError("database_url must name a file: several processes share the records.")
            event.listen(self.engine, "connect", _configure_sqlite)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)
        self._writer = threading.Lock()

    def transaction(self) -> AbstractContextManager[Session]:
        """Commits on leaving. Rows stay readable afterwards."""
        return self._sessions.begin()

    @contextmanager
    def locked(self, name: str) -> Iterator[Session]:
        """A transaction that excludes all others under this name, in any process."""
        if self.engine.dialect.name == "sqlite":
            # SQLite has one lock for everything, and its waiters poll. Threads do better to queue here.
            with self._writer, self.transaction() as session:
                session.connection().exec_driver_sql("BEGIN IMMEDIATE")
                yield session
        else:
            with self.transaction() as session:
                session.execute(select(func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))
                yield session

    def migrate(self) -> None:
        """Create the schema, or bring it up to date."""
        from alembic import command, config, util

        options = config.Config()
        options.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        try:
            with self.engine.begin() as connection:
                if self.engine.dialect.name == "sqlite":
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # its driver would commit each CREATE by itself
                options.attributes["connection"] = connection
                command.upgrade(options, "head")
        except util.CommandError as error:
            raise UnavailableError(f"The database was written by a newer release of pissa-serve: {error}") from None
        except DBAPIError as error:
            raise UnavailableError(
                redact(f"Cannot open the database {self.engine.url.database}: {error.orig}")
            ) from None
        finally:
            self.engine.dispose()


def find(session: Session, table: type[Record], principal: Principal, record_id: str, noun: str) -> Record:
    """The record with this id. Somebody else's cannot be told from one that does not exist."""
    plausible = re.fullmatch(r"[a-z0-9-]{1,64}", record_id)  # PostgreSQL raises on a NUL
    row = session.scalar(visible(table, principal).where(table.id == record_id)) if plausible else None
    if row is None:
        raise NotFoundError(f"There is no {noun} {record_id[:100]!r}.")
    return row


def newest_first(
    session: Session, table: type[Record], query: Select[Record], limit: int, after: str | None
) -> tuple[Sequence[Record], str | None]:
    """One page of a query, and what to pass as `after` for the next. That stays valid when rows are deleted."""
    if after is not None:
        if not re.fullmatch(r"[0-9]{1,18}", after):
            raise InvalidRequestError("after must be the `next` of an earlier page.")
        query = query.where(table.number < literal(int(after), BigInteger))
    rows = session.scalars(query.order_by(table.number.desc()).limit(limit + 1)).all()
    return rows[:limit], str(rows[limit - 1].number) if len(rows) > limit else None


def _configure_sqlite(connection: Any, _: Any) -> None:
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
