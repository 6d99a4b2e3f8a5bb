"""The files come first and the records last, so a restore that is cut short can be run again."""

import secrets
import tempfile
from pathlib import Path

from sqlalchemy import update

from pissa_serve.actors.formats.documents import read_document
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ArtifactError, ConflictError, NotFoundError
from pissa_serve.service.base.places import real
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import Marker, read_marker, write_marker
from pissa_serve.service.commands.data.index import FILES, INDEX, RECORDS, BackupIndex, for_each
from pissa_serve.service.hosting import data_folder
from pissa_serve.service.hosting.store_claim import claim_store
from pissa_serve.service.records.copying import copy_records, is_empty
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.database_lock import DatabaseLock
from pissa_serve.service.records.tables import StoreRow, new_id


def restore_backup(settings: Settings, location: str) -> BackupIndex:
    source = open_store(location)
    try:
        index = read_document(source, INDEX, BackupIndex)
    except NotFoundError:
        raise ArtifactError(f"{source.location} has no {INDEX}: it is no backup, or one that did not end.") from None
    database = Database(settings)
    with data_folder.claim(settings.data_dir), DatabaseLock(database), tempfile.TemporaryDirectory() as scratch:
        with database.opening():
            if not is_empty(database):
                raise ConflictError(f"The database {database.address} holds records. Restore into an empty one.")
        marker, store = _begin(settings, database, index), open_store(settings.store_location)
        keys = [key.removeprefix(f"{FILES}/") for key in index.files if key.startswith(f"{FILES}/")]
        for_each(lambda key: _copy(source, index, f"{FILES}/{key}", store, key), keys)
        for key in {RECORDS, data_folder.KEY_FILE} & index.files.keys():
            _copy(source, index, key, open_store(scratch), key)
        if (key_file := Path(scratch, data_folder.KEY_FILE)).exists():
            data_folder.write_key(settings.data_dir, key_file.read_bytes())

        backed_up = Database(Settings(data_dir=Path(scratch), database_url=None))
        backed_up.migrate()
        with backed_up.transaction() as session:  # a new identity, so that it can never pass for the original
            session.execute(update(StoreRow).values(owner=marker.owner, token=marker.token))
        database.migrate()
        with database.opening():
            copy_records(backed_up, database)
        backed_up.engine.dispose()
        claim_store(settings, database)
    return index


def _begin(settings: Settings, database: Database, index: BackupIndex) -> Marker:
    """Until the records are in, the marker keeps servers off the store."""
    if (marker := read_marker(settings)) and marker.holder == index.id:
        return marker
    if next(open_store(settings.store_location).list(), None):
        raise ConflictError(f"The store at {settings.store_location} holds files. Restore into an empty one.")
    where = {"database": database.address, "store": real(settings.store_location)}
    marker = Marker(owner=new_id("store"), token=secrets.token_hex(16), holder=index.id, beat=None, **where)
    write_marker(settings, marker)
    return marker


def _copy(source: ObjectStore, index: BackupIndex, name: str, target: ObjectStore, key: str) -> None:
    try:
        if target.write(key, source.stream(name)) != index.files[name]:
            raise ArtifactError(f"The backup is damaged: {source.url(name)} has another hash than its index says.")
    except NotFoundError:
        raise ArtifactError(f"The backup is incomplete: {source.url(name)} is missing.") from None
