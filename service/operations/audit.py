"""Compares the records with the store. It changes nothing, and the server may be running."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from sqlalchemy import select

from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ArtifactError, ConflictError, NotFoundError, StorageError
from pissa_serve.service.base.places import STORE, located
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import MARKER, read_marker
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.entries import checkpoint_id
from pissa_serve.service.records.inventory import Holding, holdings
from pissa_serve.service.records.tables import RequestRow, StoreRow

_SERVERS_FOLDER = re.compile(r"snapshots/[^/]+/[^/]+/[^/]+|tenants/[^/]+/(checkpoints|init-jobs|uploads)/[^/]+|spill")


class Audit(NamedTuple):
    records: int
    faults: list[str]
    """Records without their files."""
    strays: dict[str, int]
    """Files without a record: their bytes, by folder."""


def audit(settings: Settings, database: Database) -> Audit:
    """The records are read before and after the files, so that what comes or goes meanwhile is not reported."""
    before, being_written = _recorded(database)
    listing = list(open_store(settings.store_location).list())
    faults = {
        each.path: list(faults_of(each, open_store(located(settings, each.path)))) for each in before if each.needed
    }
    after, also_written = _recorded(database)
    known = {each.path for each in (*before, *after)} | being_written | also_written
    strays = Counter[str]()
    for info in listing:
        folders = [str(folder) for folder in PurePosixPath(info.key).parents]
        if info.key != MARKER and "spill" not in folders and not any(STORE + folder in known for folder in folders):
            folder = next(filter(_SERVERS_FOLDER.fullmatch, folders), None)
            strays[located(settings, STORE + (folder or info.key))] += info.size
    lasting = [fault for path in {each.path for each in after if each.needed} for fault in faults.get(path, ())]
    return Audit(len(after), sorted(lasting), dict(sorted(strays.items())))


def faults_of(holding: Holding, folder: ObjectStore) -> Iterator[str]:
    title = f"the {holding.kind} " + ("" if holding.kind in ("checkpoint", "upload") else "of ") + holding.record
    try:
        found, expected = {info.key: info.size for info in folder.list()}, dict(holding.files)
        if holding.kind == "snapshot" and expected.keys() <= found.keys():
            expected |= {name: shard.size for name, shard in read_index(folder).shards.items()}
    except (ArtifactError, NotFoundError, StorageError) as error:
        yield f"{title}: {error}"
        return
    if wrong := [name for name, size in expected.items() if name not in found or size not in (None, found[name])]:
        more = f", and {len(wrong) - 1:,} more of its files" if len(wrong) > 1 else ""
        yield f"{title}: {folder.url(wrong[0])} {'has another size' if wrong[0] in found else 'is missing'}{more}."


def is_servers_own(key: str) -> bool:
    """Whether only the server writes there."""
    return key == MARKER or any(_SERVERS_FOLDER.fullmatch(str(folder)) for folder in PurePosixPath(key).parents)


def check_pair(settings: Settings, database: Database) -> None:
    """Raise unless the database is of this release, and the store is its own."""
    row = None
    if database.is_current():
        with database.transaction() as session:
            row = session.scalar(select(StoreRow))
    if row is None:
        raise ConflictError(
            f"This release has not served {database.address} yet. To back it up first, stop its server and copy it."
        )
    if (marker := read_marker(settings)) is None:
        raise StorageError(f"The store at {settings.store_location} is missing. It was last at {row.location}.")
    if marker.owner != row.owner or marker.token not in (row.token, row.next_token):
        raise ConflictError(
            f"The store at {settings.store_location} last ran with another database, {marker.database}."
        )


def _recorded(database: Database) -> tuple[list[Holding], set[str]]:
    """And the folders of the saves that are under way."""
    saves = select(RequestRow.tenant, RequestRow.id).where(RequestRow.status == "queued", RequestRow.kind == "save")
    with database.transaction() as session:
        writing = {f"{STORE}tenants/{tenant}/checkpoints/{checkpoint_id(id)}" for tenant, id in session.execute(saves)}
        return list(holdings(session)), writing
