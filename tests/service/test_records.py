from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.clients.errors import PissaError, UnavailableError
from pissa_serve.service.jobs.dispatcher import may_start
from pissa_serve.service.principal import Principal
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.jobs import JobRecords
from pissa_serve.service.records.tables import Base, JobRow, new_id
from pissa_serve.service.settings import Settings


@pytest.fixture
def database(tmp_path):
    made = Database(Settings(data_dir=tmp_path))
    made.migrate()
    return made


def job(ranks=1, output="out", key=None):
    request = {"output": output}
    return JobRow(id=new_id("job"), tenant="ann", idempotency_key=key, submitted={}, request=request, ranks=ranks)


def test_the_migrations_give_exactly_the_tables(database):
    database.migrate()
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_database_from_a_newer_release_is_refused(database):
    with database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UnavailableError, match="newer release"):
        database.migrate()


@pytest.mark.parametrize("url", ["nonsense hunter2", "sqlite://", "sqlite:////no/such/x.db", "nodb://me:hunter2@h/x"])
def test_a_bad_database_url_is_refused_without_showing_it(url):
    with pytest.raises(PissaError, match="database") as refusal:
        Database(Settings(database_url=url)).migrate()
    assert "hunter2" not in str(refusal.value)


def test_racing_submissions_with_one_key_make_one_job(database):
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(JobRecords(database).add, [job(key="same") for _ in range(8)]))
    assert len({row.id for row in rows}) == 1


def test_a_writer_with_an_outdated_view_changes_nothing(database):
    records = JobRecords(database)
    queued = records.add(job())
    assert records.finish(queued, "cancelled")
    assert not records.change(queued, status="running")
    assert records.get(Principal("ann"), queued.id).status == "cancelled"


@given(st.lists(st.tuples(st.integers(1, 6), st.sampled_from("abcd")), min_size=1), st.integers(1, 8))
def test_running_jobs_fit_the_cluster_and_write_to_different_places(wishes, capacity):
    running = []
    for wish in wishes:
        while not may_start(job(*wish), running, capacity):
            running.pop(0)  # fails if a job could never start
        running.append(job(*wish))
        assert len(running) == 1 or sum(row.ranks for row in running) <= capacity
        assert len({row.request["output"] for row in running}) == len(running)
    assert may_start(job(2, "a"), [job(2, "b")], 4)
