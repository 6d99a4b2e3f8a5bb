"""A store belongs to one database, wherever either is moved or copied."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select, text

from pissa_serve.clients.errors import ConflictError, StorageError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import read_marker
from pissa_serve.service.hosting import ownership, store_claim
from pissa_serve.service.operations.audit import audit
from pissa_serve.service.operations.checkpoints import Checkpoints
from pissa_serve.service.operations.janitor import sweep
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.database_lock import DatabaseLock
from pissa_serve.service.records.inventory import holdings
from pissa_serve.service.records.payloads import unpack_payload
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import RequestRow
from tests.pissa_server import pissa
from tests.postgres import database_url, postgresql_stopped
from tests.ray_cluster import eventually
from tests.recorded import FIXTURES
from tests.service.data.folders import FACTS, contents, elsewhere, released_folder, running, start

CHECKPOINT = f"tenants/ann/checkpoints/{FACTS['checkpoint']}"


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(store_claim, "BEAT_SECONDS", 0.5)


@pytest.fixture
def original(tmp_path, database_kind):
    return Settings(data_dir=tmp_path / "data", database_url=database_url(tmp_path, database_kind))


@pytest.fixture
def shared(tmp_path):
    """SQLite, with the store outside the data folder."""
    return released_folder(Settings(data_dir=tmp_path / "data", store=str(tmp_path / "store")))


def paths(database):
    with database.transaction() as session:
        return [holding.path for holding in holdings(session)]


@pytest.mark.records
@pytest.mark.parametrize("upgraded", [False, True], ids=["the release's", "today's"])
@pytest.mark.parametrize("move", ["left", "moved", "linked", "copied"])
def test_a_data_folder_works_wherever_it_is(original, tmp_path, move, upgraded):
    old, new = original.data_dir, tmp_path / "another place"
    load = f'{{"location":"{old}/store/{CHECKPOINT}"}}'.encode().hex()
    released_folder(
        original, f"UPDATE requests SET kind = 'load', status = 'queued', payload = X'{load}' WHERE seq = 4"
    )
    if upgraded:
        start(original)
    before = contents(old / "store")
    if move != "left":
        (shutil.copytree if move == "copied" else shutil.move)(old, new)
    if move == "linked":
        old.symlink_to(new)
    settings = elsewhere(original, data_dir=old if move in ("left", "linked") else new)
    with running(settings) as database:
        assert len(paths(database)) == 3 and all(path.startswith("store://") for path in paths(database))
        assert audit(settings, database) == (3, [], {})
        with database.transaction() as session:
            queued = session.scalars(select(RequestRow).where(RequestRow.status == "queued")).one()
            assert queued.holds == unpack_payload("load", queued.payload).location == f"store://{CHECKPOINT}"
            queued.status = "failed"
        deleted = Checkpoints(settings, database).delete(Principal("ann"), FACTS["checkpoint"])
    assert deleted.location == f"{settings.data_dir}/store/{CHECKPOINT}"
    assert not (settings.data_dir / "store" / CHECKPOINT).exists()
    assert move != "copied" or contents(old / "store") == before


@pytest.mark.parametrize("upgraded", [False, True], ids=["the release's", "today's"])
@pytest.mark.parametrize("linked", ["store", "store/tenants", "store/snapshots", "store/tenants/ann"])
def test_a_copy_that_kept_a_link_to_the_originals_files_is_refused(tmp_path, linked, upgraded):
    original = released_folder(Settings(data_dir=tmp_path / "data"))
    (original.data_dir / linked).symlink_to((original.data_dir / linked).rename(tmp_path / "large disk"))
    if upgraded:
        start(original)
    copy = Settings(data_dir=shutil.copytree(original.data_dir, tmp_path / "copy", symlinks=True))
    with pytest.raises(ConflictError, match=r"copied from|is a copy"):
        start(copy)
    start(Settings(data_dir=shutil.copytree(original.data_dir, tmp_path / "whole copy")))
    start(Settings(data_dir=original.data_dir.rename(tmp_path / "moved")))


def test_a_tenants_choice_of_output_is_not_taken_for_an_earlier_store(tmp_path):
    settings = Settings(data_dir=tmp_path / "data")
    inner = "tenants/ann/tenants/bob/init-jobs/job-0123456789abcdef"
    place = f"{settings.store_location}/{inner}"
    released_folder(settings, f"UPDATE init_jobs SET status = 'failed', files = NULL, place = '{place}'")
    with running(settings) as database:
        assert {f"store://{CHECKPOINT}", f"store://{inner}"} < set(paths(database))


@pytest.mark.records
def test_what_the_release_left_in_an_earlier_store_is_read_there_and_never_removed(original, tmp_path):
    released_folder(original)
    before, settings = contents(original.data_dir / "store"), elsewhere(original, store=str(tmp_path / "new"))
    with running(settings) as database:
        assert audit(settings, database) == (3, [], {})
        Checkpoints(settings, database).delete(Principal("ann"), FACTS["checkpoint"])
        sweep(settings, database)
        assert len(paths(database)) == 2
    assert contents(original.data_dir / "store") == before


@pytest.mark.records
@pytest.mark.parametrize("upgraded", [False, True], ids=["the release's", "today's"])
@pytest.mark.parametrize("mount_point", [False, True])
def test_a_missing_store_is_not_made_anew(original, tmp_path, mount_point, upgraded):
    settings, store = released_folder(elsewhere(original, store=str(tmp_path / "store"))), tmp_path / "store"
    if upgraded:
        start(settings)
    store.rename(tmp_path / "unmounted")
    if mount_point:
        store.mkdir()
    with pytest.raises(StorageError, match=f"The store at {store} is missing.*mounted"):
        start(settings)
    assert (store.exists(), list(store.glob("*"))) == (mount_point, [])
    (tmp_path / "unmounted").rename(store)
    with running(settings) as database:
        assert audit(settings, database) == (3, [], {})


def test_another_store_must_have_the_files_unless_there_are_none(shared, tmp_path):
    start(shared)
    with pytest.raises(StorageError, match=f"is missing. Copy {shared.store} there"):
        start(moved := elsewhere(shared, store=str(tmp_path / "new")))
    shutil.copytree(shared.store, moved.store)
    start(moved)
    with pytest.raises(ConflictError, match="from different times"):
        start(shared)
    start(fresh := Settings(data_dir=tmp_path / "fresh"))
    start(elsewhere(fresh, store=str(tmp_path / "second thoughts")))


def test_a_store_refuses_another_database_and_a_copy_of_its_own(shared, tmp_path):
    start(shared)
    with pytest.raises(ConflictError, match=f"belongs to another database, {shared.data_dir}/pissa.db"):
        start(elsewhere(shared, data_dir=tmp_path / "fresh"))
    copy = elsewhere(shared, data_dir=shutil.copytree(shared.data_dir, tmp_path / "copy"))
    with pytest.raises(ConflictError, match="of which this database is a copy"):
        start(copy)
    start(moved := elsewhere(shared, data_dir=shared.data_dir.rename(tmp_path / "moved")))
    with pytest.raises(ConflictError, match=r"from different times.*claim-store"):
        start(copy)

    done = pissa("claim-store", "--data-dir", copy.data_dir, PISSA_STORE=shared.store)
    assert done.returncode == 0, done.stderr
    start(copy)
    with pytest.raises(ConflictError, match="from different times"):
        start(moved)


def test_a_copy_on_the_same_postgresql_is_refused(tmp_path):
    settings = Settings(data_dir=tmp_path, database_url=(url := database_url(tmp_path, "postgresql")))
    start(settings)
    name, admin = url.rpartition("/")[2], Database(elsewhere(settings, database_url=database_url("/", "postgresql")))
    with admin.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(text(f"CREATE DATABASE {name}_copy TEMPLATE {name}"))
    with pytest.raises(ConflictError, match="of which this database is a copy"):
        start(elsewhere(settings, database_url=f"{url}_copy"))


def test_a_running_server_keeps_its_store_from_a_copy_that_cannot_see_it(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(Database, "sees_another_at", lambda *_: False)  # as on another machine
    copy = elsewhere(shared, data_dir=tmp_path / "copy")
    with running(shared) as database:
        copy.data_dir.mkdir()
        with (
            closing(sqlite3.connect(database.address)) as live,
            closing(sqlite3.connect(copy.data_dir / "pissa.db")) as to,
        ):
            live.backup(to)
        monkeypatch.setattr(store_claim, "MISSED_BEATS", 100)
        for insist in (False, True):
            with pytest.raises(ConflictError, match="Another server is using the store"):
                store_claim.claim_store(copy, Database(copy), insist=insist)


def test_a_dead_servers_store_is_taken_over_and_one_that_was_only_frozen_then_stops(shared, monkeypatch):
    lost, frozen = [], [True]
    beat = ownership._Keeper._beat
    monkeypatch.setattr(ownership._Keeper, "_beat", lambda *arguments: None if frozen else beat(*arguments))
    with running(shared, lost.append) as database:
        successor = store_claim.claim_store(shared, database, "another holder")
        frozen.clear()
        assert "has taken over the store" in str(eventually(lambda: lost)[0])
    assert read_marker(shared) == successor


@pytest.mark.parametrize("fails", [1, 2], ids=["before the marker", "after it"])
def test_a_crash_in_the_middle_of_a_claim_locks_nobody_out(shared, monkeypatch, fails):
    start(shared)
    write = store_claim.write_marker
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(store_claim, "write_marker", lambda *arguments: (fails == 2 and write(*arguments), 1 / 0))
            start(shared)
    start(shared)


def test_a_start_on_a_full_store_says_what_may_be_freed(shared, monkeypatch):
    def full(*_):
        raise StorageError("No space left on device.")

    start(shared)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"No space left.* spill/ may be emptied"):
        patch.setattr(store_claim, "write_marker", full)
        start(shared)
    start(shared)


def test_the_lock_is_taken_again_after_postgresql_restarts(tmp_path, monkeypatch):
    settings = Settings(data_dir=tmp_path / "one", store=str(tmp_path / "store"))
    settings = elsewhere(settings, database_url=database_url(tmp_path, "postgresql"))
    monkeypatch.setattr(store_claim, "MISSED_BEATS", 100)
    held = text(
        "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database "
        "WHERE locktype = 'advisory' AND datname = current_database()"
    )
    with running(settings) as database:
        with monkeypatch.context() as late:  # so that the second server is the quicker
            late.setattr(DatabaseLock, "renew", lambda _: None)
            with postgresql_stopped():
                pass
            with pytest.raises(ConflictError, match="Another server is using"):
                start(elsewhere(settings, data_dir=tmp_path / "two"))
        with database.connection() as connection:
            eventually(lambda: connection.scalar(held) == 1)
            assert connection.scalar(text("SHOW lock_timeout")) == "1min"
            assert connection.connection.driver_connection.info.get_parameters()["keepalives_idle"] == "10"
        with pytest.raises(ConflictError, match="Another server is using the database"):
            start(elsewhere(settings, data_dir=tmp_path / "two"))


def test_a_pool_on_a_model_in_the_store_follows_it(tmp_path):
    def configure(settings):
        with running(settings) as database:
            PoolRecords(database).configure([plan_pool(PoolRequest(model=f"{settings.store_location}/model"))])
            return [(pool.id, pool.name) for pool in PoolRecords(database).all()]

    shutil.copytree(FIXTURES / "v1/bucket/model", tmp_path / "old/store/model")
    [(pool, _)] = configure(Settings(data_dir=tmp_path / "old"))
    moved = Settings(data_dir=(tmp_path / "old").rename(tmp_path / "new"))
    assert configure(moved) == [(pool, f"{tmp_path}/new/store/model")]


def test_it_does_not_follow_to_a_new_empty_store(tmp_path):
    settings = Settings(data_dir=tmp_path / "data", store=str(tmp_path / "old"))
    model = str(shutil.copytree(FIXTURES / "v1/bucket/model", tmp_path / "old/model"))
    with running(settings) as database:
        PoolRecords(database).configure([plan_pool(PoolRequest(model=model))])
    with running(elsewhere(settings, store=str(tmp_path / "new"))) as database:
        assert [pool.settings["model"] for pool in PoolRecords(database).all()] == [model]
