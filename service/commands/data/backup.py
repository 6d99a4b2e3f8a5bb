"""The records are copied in one transaction. Until their files have followed, the server removes none."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from sqlalchemy import delete

from pissa_serve.actors.storage.folder_store import LOST_AND_FOUND
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError, PissaError, StorageError
from pissa_serve.clients.schemas.manifest import FileRecord
from pissa_serve.service.base.background import repeating
from pissa_serve.service.base.places import STORE, is_own, real, within
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.commands.data.index import FILES, INDEX, RECORDS, BackupIndex, for_each
from pissa_serve.service.hosting.data_folder import KEY_FILE
from pissa_serve.service.operations.audit import check_pair, faults_of, is_servers_own
from pissa_serve.service.records.copying import copy_records
from pissa_serve.service.records.database import Database, existing_database
from pissa_serve.service.records.holds import read_holds
from pissa_serve.service.records.inventory import Holding, holdings
from pissa_serve.service.records.tables import HoldRow, new_id, now

HOLD = timedelta(minutes=5)
"""A backup that is killed holds the server's files for so long."""


def back_up(settings: Settings, output: str) -> BackupIndex:
    database, target = existing_database(settings), open_store(output)
    check_pair(settings, database)
    if within(real(target.location), real(settings.store_location)):
        raise InvalidRequestError(f"{target.location} is inside the store. Put the backup somewhere else.")
    if next(target.list(), None):
        raise ConflictError(f"{target.location} is not empty. Name a new folder or prefix.")
    target.check_writable()
    if not target.remote:
        _make_private(Path(target.location))
    try:
        with _holding(database) as hold, tempfile.TemporaryDirectory() as scratch:
            index = _copy(settings, database, target, hold, Path(scratch))
        target.put(INDEX, index.model_dump_json(indent=1).encode())
    except BaseException:
        with suppress(PissaError):
            target.clear(keep=LOST_AND_FOUND)
        raise
    return index


def _make_private(folder: Path) -> None:
    """It will hold the administrator's key, and all tenants' data."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise StorageError(f"Cannot close {folder} to other users: {error.strerror}. Name a folder in it.") from None


def _copy(settings: Settings, database: Database, target: ObjectStore, hold: "_Hold", scratch: Path) -> BackupIndex:
    created, copy = now(), Database(Settings(data_dir=scratch, database_url=None))
    copy.migrate()
    copy_records(database, copy)
    with copy.transaction() as session:
        held, recorded = read_holds(session, settings), list(holdings(session))
    copy.engine.dispose()  # which folds the write-ahead log into the file
    files = {RECORDS: target.write(RECORDS, open_store(str(scratch)).stream(RECORDS))}
    with suppress(NotFoundError):
        files[KEY_FILE] = target.put(KEY_FILE, open_store(str(settings.data_dir)).read(KEY_FILE))

    wanted = [each for each in recorded if each.needed or (each.files and held.cover(each.path))]
    store, stored = open_store(settings.store_location), target.at(FILES)
    keys = _keys_to_copy(store, wanted, recorded)
    snapshots = {key for key in keys if key.startswith("snapshots/")}

    def copy_file(key: str) -> FileRecord | None:
        with suppress(NotFoundError):  # if a record names it, that is found below
            return stored.write(key, store.stream(key))
        return None

    # Snapshots are replaced every minute, and the old ones pile up while they are held. So they go first.
    copied = for_each(copy_file, snapshots)
    hold.narrow({STORE + key.partition("/")[0] for key in keys - snapshots})
    copied |= for_each(copy_file, keys - snapshots)
    if hold.has_lapsed():
        raise StorageError("The backup lost touch with the database for too long, so files may have gone meanwhile.")
    files |= {f"{FILES}/{key}": record for key, record in sorted(copied.items()) if record}
    own = [each for each in wanted if is_own(each.path)]
    faults = [fault for each in own for fault in faults_of(each, stored.at(each.path.removeprefix(STORE)))]
    left_out = sorted({each.path for each in wanted if not is_own(each.path)})
    return BackupIndex(
        id=new_id("backup"), created=created, files=files, left_out=tuple(left_out), faults=tuple(faults)
    )


def _keys_to_copy(store: ObjectStore, wanted: Sequence[Holding], recorded: Sequence[Holding]) -> set[str]:
    """The records' folders, and whatever else has been put into the store. Not what is being made or removed."""
    verdicts = dict.fromkeys((each.path for each in recorded), False) | {each.path: True for each in wanted}

    def is_wanted(key: str) -> bool:
        folders = (f"{STORE}{folder}" for folder in Path(key).parents)
        return next((verdicts[folder] for folder in folders if folder in verdicts), not is_servers_own(key))

    return {info.key for info in store.list() if is_wanted(info.key)}


class _Hold:
    def __init__(self, database: Database) -> None:
        self._database, self._name, self._paths = database, new_id("hold"), {STORE}
        self._until, self._lapsed = now() + HOLD, False

    def narrow(self, paths: set[str]) -> None:
        self._paths = paths
        self.renew()

    def renew(self) -> None:
        with self._database.locked("holds") as session:
            session.execute(delete(HoldRow).where(HoldRow.id.startswith(self._name) | (HoldRow.until < now())))
            until = now() + HOLD
            session.add_all(
                HoldRow(id=f"{self._name}-{n}", path=path, until=until) for n, path in enumerate(self._paths)
            )
        self._lapsed, self._until = self.has_lapsed(), until

    def has_lapsed(self) -> bool:
        return self._lapsed or now() > self._until


@contextmanager
def _holding(database: Database) -> Iterator[_Hold]:
    hold = _Hold(database)
    with database.opening():
        hold.renew()
        try:
            with repeating("backup's hold", HOLD.total_seconds() / 10, hold.renew):
                yield hold
        finally:
            hold.narrow(set())
