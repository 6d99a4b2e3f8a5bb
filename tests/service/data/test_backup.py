"""`pissa backup`, `restore` and `doctor --data` on records at rest. `test_outages.py` has them beside training."""

import json
import shutil
from pathlib import Path

import pytest
from sqlalchemy import select

from pissa_serve.actors.storage.folder_store import FolderStore
from pissa_serve.clients.errors import ArtifactError, ConflictError, InvalidRequestError, NotFoundError, StorageError
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.commands.data.backup import back_up
from pissa_serve.service.commands.data.restore import restore_backup
from pissa_serve.service.hosting.data_folder import administrator_key
from pissa_serve.service.operations.audit import audit
from pissa_serve.service.operations.checkpoints import Checkpoints
from pissa_serve.service.operations.janitor import sweep
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.tables import Base, HoldRow, KeyRow
from tests.pissa_server import pissa
from tests.postgres import database_url
from tests.service.data.folders import FACTS, contents, elsewhere, released_folder, running, start

CHECKPOINT = f"store/tenants/ann/checkpoints/{FACTS['checkpoint']}"


@pytest.fixture
def original(tmp_path, database_kind):
    start(
        settings := released_folder(
            Settings(data_dir=tmp_path / "data", database_url=database_url(tmp_path, database_kind))
        )
    )
    administrator_key(settings.data_dir)
    return settings


def rows(settings):
    with Database(settings).connection() as connection:
        tables = [table for table in Base.metadata.sorted_tables if table.name != "store"]
        return {table.name: connection.execute(table.select().order_by(*table.primary_key)).all() for table in tables}


def files(folder):
    return {name: digest for name, digest in contents(Path(folder)).items() if name != "owner.json"}


@pytest.mark.records
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_backup_restores_into_either_kind_of_database_and_store(original, tmp_path, s3_bucket, kind):
    (original.data_dir / "store/tenants/ann/put here by hand").write_text("kept")
    back_up(original, f"{s3_bucket}/backup")
    on_s3 = Settings(
        data_dir=tmp_path / "s3", store=f"{s3_bucket}/store", database_url=database_url(tmp_path / "s3", kind)
    )
    restore_backup(on_s3, f"{s3_bucket}/backup")
    back_up(on_s3, str(tmp_path / "backup"))
    restore_backup(last := Settings(data_dir=tmp_path / "last"), str(tmp_path / "backup"))
    assert rows(last) == rows(on_s3) == rows(original) and len(rows(last)["requests"]) == 5
    assert files(last.store_location) == files(original.store_location)
    assert administrator_key(last.data_dir) == administrator_key(original.data_dir)
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o700
    with running(on_s3) as database, database.transaction() as session:
        session.add(KeyRow(id="its number is free", tenant="ann", digest=""))
    with pytest.raises(ConflictError, match="belongs to another database"):
        start(elsewhere(last, store=original.store_location))


@pytest.mark.records
def test_what_is_deleted_during_a_backup_is_in_it_and_goes_afterwards(original, tmp_path, monkeypatch):
    database, expected, listing = Database(original), files(original.store_location), FolderStore.list

    def delete_first(store, **options):
        if store.location == original.store_location:
            Checkpoints(original, database).delete(Principal("ann"), FACTS["checkpoint"])
            sweep(original, database)
        return listing(store, **options)

    monkeypatch.setattr(FolderStore, "list", delete_first)
    assert not back_up(original, str(tmp_path / "backup")).faults
    assert files(tmp_path / "backup/store") == expected
    sweep(original, database)
    assert not (original.data_dir / CHECKPOINT).exists()
    with database.transaction() as session:
        assert not session.scalars(select(HoldRow)).all()


def test_neither_command_overwrites_anything(original, tmp_path):
    back_up(original, backup := str(tmp_path / "backup"))
    before = contents(tmp_path / "backup"), files(original.store_location), rows(original)
    for refused, kind, why in [
        (lambda: back_up(original, backup), ConflictError, "is not empty"),
        (lambda: back_up(original, f"{original.store_location}/b"), InvalidRequestError, "inside the store"),
        (lambda: back_up(Settings(data_dir=tmp_path / "typo"), f"{backup}2"), NotFoundError, "no database at"),
        (lambda: back_up(elsewhere(original, store=f"{backup}3"), f"{backup}2"), StorageError, "is missing"),
        (lambda: restore_backup(original, backup), ConflictError, "holds records"),
        (
            lambda: restore_backup(Settings(data_dir=tmp_path / "new", store=original.store_location), backup),
            ConflictError,
            "holds files",
        ),
        (
            lambda: restore_backup(Settings(data_dir=tmp_path / "new"), str(original.data_dir)),
            ArtifactError,
            "no backup",
        ),
    ]:
        with pytest.raises(kind, match=why):
            refused()
    assert before == (contents(tmp_path / "backup"), files(original.store_location), rows(original))
    assert not (tmp_path / "typo").exists()


def test_a_store_and_a_backup_may_be_disks_of_their_own_and_the_backup_is_private(original, tmp_path):
    backup, restored = tmp_path / "backup", Settings(data_dir=tmp_path / "new")
    for mount in (Path(original.store_location), backup, Path(restored.store_location)):
        (mount / "lost+found").mkdir(parents=True)
        (mount / "lost+found/#12").write_text("for root alone")
    assert not any("lost+found" in name for name in back_up(original, str(backup)).files)
    assert backup.stat().st_mode & 0o077 == 0
    restore_backup(restored, str(backup))
    with running(restored) as database:
        assert audit(restored, database) == (3, [], {})


def test_a_damaged_backup_is_named_and_the_restore_can_be_run_again(original, tmp_path):
    back_up(original, str(backup := tmp_path / "backup"))
    target, index = Settings(data_dir=tmp_path / "new"), backup / CHECKPOINT / "checkpoint.json"
    whole = index.read_bytes()
    index.write_bytes(whole.replace(b'"step": 1', b'"step": 2'))
    with pytest.raises(ArtifactError, match=f"{index} has another hash"):
        restore_backup(target, str(backup))
    with pytest.raises(ConflictError, match="belongs to another database"):
        start(target)
    index.write_bytes(whole)
    restore_backup(target, str(backup))
    with running(target) as database:
        assert audit(target, database) == (3, [], {})


def test_the_commands_list_records_without_files_and_files_without_records(original, tmp_path):
    folder, own = original.data_dir, ("--data-dir", original.data_dir)
    assert "All 3 records have their files" in pissa("doctor", "--data", *own).stdout
    [snapshot] = folder.glob("store/snapshots/*/*/*/checkpoint.json")
    (shard := snapshot.with_name(next(iter(json.loads(snapshot.read_text())["shards"])))).write_bytes(b"cut")
    shutil.move(folder / CHECKPOINT, stray := folder / "store/tenants/ann/checkpoints/checkpoint-0")
    done = pissa("doctor", "--data", *own)
    assert done.returncode == 1 and [line.split()[0] for line in done.stdout.splitlines() if line[0] != " "] == [
        "problem",
        "problem",
        "warning",
    ]
    for named in (
        f"{shard} has another size",
        f"checkpoint {FACTS['checkpoint']}",
        "1 more of its files",
        f"{stray} (",
    ):
        assert named in done.stdout

    done = pissa("backup", tmp_path / "backup", *own)
    assert (done.returncode, done.stdout.count("Already damaged")) == (1, 2)
    done = pissa("restore", tmp_path / "backup", "--data-dir", tmp_path / "new")
    assert done.returncode == 0, done.stderr
