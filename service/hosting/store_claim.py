"""Binds a store to one database. Two that shared it would delete each other's snapshots and checkpoints."""

import secrets
import time
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ConflictError, StorageError
from pissa_serve.service.base.places import is_own, located, real, within
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import MARKER, Marker, read_marker, write_marker
from pissa_serve.service.records import relocation
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.holds import read_holds
from pissa_serve.service.records.inventory import holdings
from pissa_serve.service.records.pools import follow_store
from pissa_serve.service.records.tables import StoreRow, new_id

BEAT_SECONDS = 10.0
"""A running server shows so often that it lives."""
MISSED_BEATS = 3
"""After so many it is taken for dead."""
_INSIST = "If this database is to have the store as it is now, run `pissa claim-store`."


def claim_store(settings: Settings, database: Database, holder: str = "", *, insist: bool = False) -> Marker:
    """For a migrated database whose lock is held. Without a `holder`, no server is about to run.

    `insist` takes a store that is missing or another's, but never one that is in use.
    """
    marker = read_marker(settings)
    if marker and marker.holder != holder:
        _outwait(settings, marker)
    # The token goes to the database first, so that a crash between the two writes locks nobody out.
    with database.transaction() as session:
        row = session.scalar(select(StoreRow))
        roots = {row.location} if row else relocation.earlier_roots(session, settings)
        if row is None:
            relocation.make_relative(session, roots)
        if marker and not insist:
            _check_owner(settings, database, row, marker)
        elif not insist:
            _check_new(session, settings, row)
        for root in roots:
            if not insist:
                _check_links(settings, database, root, upgrading=row is None)
            if marker or row is None:  # else this is a new store, and the models stay in the old one
                follow_store(session, root, settings.store_location)
        row = row or StoreRow(owner=new_id("store"), location=settings.store_location)
        if marker and marker.token == row.next_token:
            row.token = marker.token
        row.next_token = secrets.token_hex(16)
        session.add(row)
    where = {"database": database.address, "store": real(settings.store_location)}
    claim = Marker(owner=row.owner, token=row.next_token, holder=holder, beat=0 if holder else None, **where)
    if marker:
        try:
            write_marker(settings, claim)
        except StorageError as error:
            raise StorageError(f"{error} If the store is full, free a few kilobytes: spill/ may be emptied.") from None
    elif not open_store(settings.store_location).put_if_absent(MARKER, claim.model_dump_json(indent=1).encode()):
        raise ConflictError(f"Another server has just claimed the store at {settings.store_location}.")
    with database.transaction() as session:
        row.token, row.location = claim.token, settings.store_location
        session.add(row)
    return claim


def _check_owner(settings: Settings, database: Database, row: StoreRow | None, marker: Marker) -> None:
    store = f"The store at {settings.store_location}"
    if row is None or row.owner != marker.owner:
        raise ConflictError(
            f"{store} belongs to another database, {marker.database}. Give this server a store of its own. {_INSIST}"
        )
    if marker.token not in (row.token, row.next_token):
        raise ConflictError(
            f"{store} and this database are from different times: one has been used without the other. The store last "
            f"ran with {marker.database}. Restore both from one backup. {_INSIST}"
        )
    if marker.store == real(settings.store_location) and database.sees_another_at(marker.database):
        raise ConflictError(
            f"{store} belongs to {marker.database}, of which this database is a copy. Copy the store too, and name "
            f"the copy in `store`. {_INSIST}"
        )


def _check_links(settings: Settings, database: Database, earlier: str, upgrading: bool) -> None:
    """A copy that kept its links shares what they lead to with the store that it was copied from."""
    store = settings.store_location
    if not (store.startswith("/") and earlier.startswith("/")):
        return
    if real(earlier) == real(store):
        # Release 0.1.0 wrote no marker that could name its database.
        original = str(Path(earlier).with_name("pissa.db"))
        shared = [Path(store)] if upgrading and database.sees_another_at(original) else []
    else:
        folders = (*Path(store).glob("*/"), *Path(store).glob("*/*/"))
        shared = [each for each in folders if real(str(each)) == real(f"{earlier}/{each.relative_to(store)}")]
    if shared:
        raise ConflictError(
            f"The store at {store} shares {real(str(shared[0]))} with the server that this one was copied from. "
            f"Copy that folder too, as `cp -L` does. {_INSIST}"
        )


def _check_new(session: Session, settings: Settings, row: StoreRow | None) -> None:
    """The store has no marker. That is right at a first start, or after a change of store that left nothing."""
    needed = [holding for holding in holdings(session) if holding.needed]
    if row and row.token:
        moved = row.location != settings.store_location
        paths = (*(holding.path for holding in needed), *read_holds(session, settings).paths)
        if moved and not any(map(is_own, paths)):
            return
        remedy = f"Copy {row.location} there." if moved else "Is its disk mounted?"
    else:
        ours = [holding for holding in needed if is_own(holding.path) or holding.kind != "artifact"]
        if not ours or any(relocation.is_there(holding, located(settings, holding.path)) for holding in ours):
            return
        remedy = "None of the files that the records name is there. Is its disk mounted?"
    raise StorageError(f"The store at {settings.store_location} is missing. {remedy} {_INSIST}")


def _outwait(settings: Settings, marker: Marker) -> None:
    """Unless it stopped in order, the last server may still run. A store inside the data folder is behind its lock."""
    if marker.beat is None or within(real(settings.store_location), str(settings.data_dir)):
        return
    for _ in range(10 * MISSED_BEATS):
        time.sleep(BEAT_SECONDS / 10)
        if (latest := read_marker(settings)) is None or latest.beat is None:
            return
        if latest != marker:
            raise ConflictError(
                f"Another server is using the store at {settings.store_location}, with the database {latest.database}."
            )
