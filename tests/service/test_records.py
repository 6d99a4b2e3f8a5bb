import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select

from pissa_serve.clients.errors import ConflictError, PissaError, UnavailableError
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.hosting.ports import free_port
from pissa_serve.service.records.database import CONNECTIONS, Database
from pissa_serve.service.records.database_lock import DatabaseLock
from pissa_serve.service.records.tables import Base, KeyRow
from tests.ray_cluster import eventually

pytestmark = pytest.mark.records


def test_the_migrations_give_exactly_the_tables(database):
    database.migrate()
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_database_from_a_newer_release_is_refused(database):
    with database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UnavailableError, match="newer release"):
        database.migrate()


@pytest.mark.parametrize(
    "url",
    [
        "nonsense hunter2",
        "sqlite://",
        "sqlite:////no/such/x.db",
        "nodb://me:hunter2@127.0.0.1/x",
        "postgres://me:hunter2@127.0.0.1:{port}/x",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/x",
        "postgresql://me:hunter2@127.0.0.1:port/x",
        "postgresql://me@127.0.0.1:{port}/x?password=hunter2&nonsense=1",
    ],
)
def test_a_bad_database_url_is_refused_without_showing_it(url):
    with pytest.raises(PissaError, match="database") as refusal:
        Database(Settings(database_url=url.format(port=free_port()))).migrate()
    assert "hunter2" not in str(refusal.value)


def test_the_password_is_redacted_wherever_it_turns_up():
    Database(Settings(database_url="postgresql://me:correct%2Fhorse@127.0.0.1/x?password=battery-staple"))
    assert redact("correct/horse, battery-staple") == "***, ***"


def test_a_lock_excludes_other_processes_connections(settings, database):
    def add_next(through):
        with through.locked("ann") as session:
            count = str(session.scalar(select(func.count(KeyRow.id))))
            session.add(KeyRow(id=count, tenant="ann", digest=count))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_next, [database, Database(settings)] * 20))
    with database.transaction() as session:
        assert session.scalars(select(KeyRow.id).order_by(KeyRow.number)).all() == [str(n) for n in range(40)]


def test_those_who_wait_for_a_lock_leave_connections_for_others(database):
    started = threading.Semaphore(0)

    def wait():
        started.release()
        with database.locked("ann"):
            pass

    with ThreadPoolExecutor(2 * CONNECTIONS) as pool, database.locked("ann"):
        for _ in range(2 * CONNECTIONS):
            pool.submit(wait)
            started.acquire()
        assert database.engine.pool.checkedout() == 1


def test_one_server_holds_a_database_at_a_time(settings, database):
    def can_claim():
        try:
            with DatabaseLock(Database(settings)):
                return True
        except ConflictError:
            return False

    with DatabaseLock(database):
        database.migrate()
        assert not can_claim()
    eventually(can_claim)
