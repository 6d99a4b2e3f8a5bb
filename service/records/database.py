"""The connection to SQLite or PostgreSQL, and the schema's migrations."""

import os
import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    BigInteger,
    Connection,
    Engine,
    Select,
    bindparam,
    create_engine,
    event,
    func,
    literal,
    make_url,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session, sessionmaker

from pissa_serve.clients.errors import InvalidRequestError, NotFoundError, UnavailableError
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.redaction import redact, remember
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.shares import readable
from pissa_serve.service.records.tables import Record, visible

CONNECTIONS = 16
"""The most that one process opens."""
_CONNECTING = {
    "connect_timeout": "10",
    # Without these, a connection to a machine that has gone would hang for a quarter of an hour or more.
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}
_SESSION = {
    "lock_timeout": "60s",
    "idle_in_transaction_session_timeout": "5min",  # a frozen process gives up its locks
    "tcp_keepalives_idle": "10",  # and so does one whose machine has gone
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "4",
}
_LOCK = select(func.pg_advisory_xact_lock(bindparam("key", type_=BigInteger)))
_ID = re.compile(r"[a-z0-9-]{1,64}")
_MIGRATIONS = str(Path(__file__).with_name("migrations"))
_TOO_NEW = "The database was written by a newer release of pissa-serve"
_DRIVERS = {"postgres": "postgresql+psycopg", "postgresql": "postgresql+psycopg"}


class Database:
    def __init__(self, settings: Settings) -> None:
        self.engine = _engine(settings)
        self.is_sqlite = self.engine.dialect.name == "sqlite"
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)
        self._queues: dict[int, threading.Lock] = {}

    def transaction(self) -> AbstractContextManager[Session]:
        """Commits on leaving. Rows stay readable afterwards."""
        return self._sessions.begin()

    def connection(self) -> AbstractContextManager[Connection]:
        """A transaction without the ORM's bookkeeping. It commits on leaving."""
        return self.engine.begin()

    @contextmanager
    def locked(self, *names: str) -> Iterator[Session]:
        """A transaction that excludes all others under any of these names, in any process."""
        # Everybody takes the locks in one order, so that no two wait for each other.
        keys = [0] if self.is_sqlite else sorted({zlib.crc32(name.encode()) for name in names})
        with ExitStack() as stack:
            # Threads queue here. SQLite has one lock for everything, and its waiters poll; on PostgreSQL one tenant's
            # waiters would take up all the connections.
            for key in keys:
                stack.enter_context(self._queues.setdefault(key, threading.Lock()))
            session = stack.enter_context(self.transaction())
            if self.is_sqlite:
                session.connection().exec_driver_sql("BEGIN IMMEDIATE")
            else:
                for key in keys:
                    session.connection().execute(_LOCK, {"key": key})
            yield session

    @property
    def address(self) -> str:
        """Where it is, without credentials."""
        url = self.engine.url
        if self.is_sqlite:
            return os.path.realpath(url.database or "")
        return f"postgresql://{url.host or ''}:{url.port or 5432}/{url.database}"

    def sees_another_at(self, address: str) -> bool:
        """Whether another database than this is at that address, as far as that can be told from here."""
        if self.is_sqlite:
            return Path(address).is_file() and not Path(address).samefile(self.address)
        server, _, name = address.rpartition("/")
        query = text("SELECT 1 FROM pg_database WHERE datname = :name AND datname <> current_database()")
        with self.connection() as connection:
            return self.address.startswith(f"{server}/") and connection.scalar(query, {"name": name}) is not None

    def migrate(self) -> None:
        """Create the schema, or bring it up to date."""
        from alembic import command, config, util

        options = config.Config()
        options.set_main_option("script_location", _MIGRATIONS.replace("%", "%%"))
        try:
            with self.opening(), self.engine.begin() as connection:
                if self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # its driver would commit each CREATE by itself
                options.attributes["connection"] = connection
                command.upgrade(options, "head")
        except util.CommandError as error:
            raise UnavailableError(f"{_TOO_NEW}: {error}") from None
        finally:
            self.engine.dispose()

    def is_current(self) -> bool:
        """Whether `migrate` would have nothing to do. It changes nothing."""
        from alembic import migration, script

        with self.opening(), self.engine.connect() as connection:
            found = migration.MigrationContext.configure(connection).get_current_revision()
        known = [each.revision for each in script.ScriptDirectory(_MIGRATIONS).walk_revisions()]
        if found and found not in known:
            raise UnavailableError(f"{_TOO_NEW}: its schema is {found}.")
        return found == known[0]

    @contextmanager
    def opening(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise UnavailableError(
                redact(f"Cannot open the database {self.engine.url.database}: {error.orig}")
            ) from None


def existing_database(settings: Settings) -> Database:
    """For a command that must not make one."""
    database = Database(settings)
    if database.is_sqlite and not Path(database.address).is_file():
        raise NotFoundError(f"There is no database at {database.address}. Give the server's --data-dir or --config.")
    return database


def is_outage(error: BaseException) -> bool:
    """Whether the database is away, full, busy or, as after a failover, read-only."""
    if isinstance(error, OperationalError | InterfaceError | PoolTimeoutError):
        return True
    read_only = isinstance(error, DBAPIError) and getattr(error.orig, "sqlstate", None) == "25006"
    return read_only or (isinstance(error, DBAPIError) and error.connection_invalidated)


def is_deadlock(error: DBAPIError) -> bool:
    """PostgreSQL has undone the transaction in favour of another, and it can be tried again."""
    return getattr(error.orig, "sqlstate", None) == "40P01"


def plausible(record_id: str) -> bool:
    """Whether to look for it at all: PostgreSQL raises on a NUL."""
    return _ID.fullmatch(record_id) is not None


def find(
    session: Session, table: type[Record], principal: Principal, record_id: str, noun: str, *, shared: bool = False
) -> Record:
    """The record with this id. Somebody else's cannot be told from one that does not exist, unless `shared` lets in."""
    query = (readable if shared else visible)(table, principal)
    row = session.scalar(query.where(table.id == record_id)) if plausible(record_id) else None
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


def _engine(settings: Settings) -> Engine:
    options = {"pool_size": CONNECTIONS, "max_overflow": 0, "hide_parameters": True}
    try:
        url = _url(settings)
        if url.get_backend_name() == "postgresql":
            patient = url.update_query_dict({**_CONNECTING, **url.query})
            # At this level, what is read after taking a lock is up to date.
            engine = create_engine(patient, isolation_level="READ COMMITTED", pool_pre_ping=True, **options)
            event.listen(engine, "connect", _configure_postgresql)
            return engine
        if url.get_backend_name() != "sqlite":
            raise InvalidRequestError("database_url must name a PostgreSQL or an SQLite database.")
        if url.database in (None, "", ":memory:"):
            raise InvalidRequestError("database_url must name a file: several processes share the records.")
        engine = create_engine(url, pool_use_lifo=True, **options)  # the last one used has the warmest cache
    except ImportError:
        raise InvalidRequestError(
            "The driver for database_url is missing. For postgresql://, run: pip install 'pissa-serve[postgres]'"
        ) from None
    except (SQLAlchemyError, ValueError):
        raise InvalidRequestError("database_url is not a URL such as postgresql://USER@HOST/NAME.") from None
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _url(settings: Settings) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(settings.data_dir / "pissa.db"))
    url = make_url(settings.database_url.get_secret_value().strip())
    if "@" in (url.host or ""):  # the rest of the password would be looked up as a host, and shown in the error
        raise InvalidRequestError("In database_url, write the @ in a password as %40.")
    for password in (url.password or "", *url.normalized_query.get("password", ())):
        remember(password)
    return url.set(drivername=_DRIVERS.get(url.drivername.lower(), url.drivername.lower()))


def _configure_postgresql(connection: Any, _: Any) -> None:
    connection.execute("; ".join(f"SET {name} = '{value}'" for name, value in _SESSION.items()))
    connection.commit()


def _configure_sqlite(connection: Any, _: Any) -> None:
    # Pages of 16 KiB halve the cost of writing a large batch. An existing database keeps the size that it has.
    pragmas = ("busy_timeout = 30000", "page_size = 16384", "journal_mode = WAL", "synchronous = FULL")
    for pragma in (*pragmas, "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
