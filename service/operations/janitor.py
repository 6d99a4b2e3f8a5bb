"""Removes what has expired or been deleted: files first, so that a record is never lost before them."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import delete, exists, func, select, update

from pissa_serve.actors.storage.store import open_store
from pissa_serve.service.base.background import logged
from pissa_serve.service.base.places import is_own, located, recorded
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import check_present
from pissa_serve.service.records import parts, result_sizes, shares
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.holds import Holds, read_holds
from pissa_serve.service.records.journal import end_adapter
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, PoolRow, RequestRow, now
from pissa_serve.service.records.team_tables import UploadRow

BATCH = 1000
"""Rows in one transaction, which makes other writers wait."""


def sweep(settings: Settings, database: Database) -> None:
    """Several replicas may do this at once."""
    _sweep_requests(settings, database)
    finish_deletions(database)
    with database.connection() as connection:
        parts.sweep(connection)
    _sweep_uploads(settings, database)
    with database.transaction() as session:
        shares.sweep(session)
    with database.transaction() as session:
        expired = select(CheckpointRow).where(CheckpointRow.expires <= now())
        checkpoints = session.scalars(expired.order_by(func.random()).limit(BATCH)).all()  # held ones block no others
        unswept = AdapterRow.status == "deleted", AdapterRow.snapshot_seq >= 0
        adapters = session.scalars(select(AdapterRow).where(*unswept).limit(BATCH)).all()
        holds = read_holds(session, settings) if adapters else Holds(frozenset())
    for checkpoint, is_last in _unheld(settings, database, checkpoints):
        with logged("janitor"):
            if is_last:
                _clear(settings, checkpoint.location)
            with database.transaction() as session:
                session.execute(delete(CheckpointRow).where(CheckpointRow.id == checkpoint.id))
    for adapter in adapters:
        if not holds.cover(folder := recorded(settings, settings.snapshots(adapter.tenant, adapter.id))):
            with logged("janitor"):
                _clear(settings, folder)
                with database.transaction() as session:
                    session.execute(update(AdapterRow).where(AdapterRow.id == adapter.id).values(snapshot_seq=-1))
    # A deleted adapter's record stays while a repeat of one of its requests can still be answered.
    forgotten = AdapterRow.snapshot_seq < 0, ~exists().where(RequestRow.adapter == AdapterRow.id)
    with database.transaction() as session:
        session.execute(delete(AdapterRow).where(AdapterRow.status == "deleted", *forgotten))


def clear_checkpoints(settings: Settings, database: Database, expired: Sequence[CheckpointRow]) -> None:
    """Remove their files, but for those that are still needed. The records stay until the next sweep."""
    for checkpoint, is_last in _unheld(settings, database, expired):
        if is_last:
            _clear(settings, checkpoint.location)


def finish_deletions(database: Database) -> None:
    """A stopped pool cannot do that, and need not start for an adapter with nothing else queued."""
    ahead = RequestRow.adapter == AdapterRow.id, RequestRow.status == "queued", RequestRow.kind != "delete"
    doomed = AdapterRow.status == "deleting", PoolRow.id == AdapterRow.pool, ~PoolRow.wanted, ~exists().where(*ahead)
    with database.transaction() as session:
        found = session.execute(select(AdapterRow.id, AdapterRow.tenant, PoolRow).where(*doomed)).all()
    for adapter_id, tenant, pool in found:
        with database.locked(tenant) as session:
            end_adapter(session, adapter_id, pool)


def _unheld(
    settings: Settings, database: Database, expired: Sequence[CheckpointRow]
) -> list[tuple[CheckpointRow, bool]]:
    """Each with whether its files go too: a copy that is kept has the same."""
    if not expired:
        return []
    # These locks wait for any request that is being accepted, which may hold one or put its expiry off.
    ids = [each.id for each in expired]
    still = select(CheckpointRow).where(CheckpointRow.id.in_(ids), CheckpointRow.expires <= now())
    with database.locked("janitor") as session:
        rows = session.scalars(still.order_by(CheckpointRow.number).with_for_update()).all()
        holds = read_holds(session, settings)
        copies = CheckpointRow.location.in_([row.location for row in rows]), CheckpointRow.kept()
        copied = set(session.scalars(select(CheckpointRow.location).where(*copies)))
    return [(row, row.location not in copied) for row in rows if not holds.cover(row.location)]


def _sweep_uploads(settings: Settings, database: Database) -> None:
    with database.transaction() as session:
        expired = session.scalars(select(UploadRow).where(UploadRow.expires <= now()).limit(BATCH)).all()
        holds = read_holds(session, settings) if expired else Holds(frozenset())
    for upload in (each for each in expired if not holds.cover(each.location)):
        with logged("janitor"):
            _clear(settings, upload.location)
            with database.transaction() as session:
                session.execute(delete(UploadRow).where(UploadRow.id == upload.id))


def _clear(settings: Settings, path: str) -> None:
    """Nothing is removed outside the store, and a store that is missing is not taken for cleared."""
    if is_own(path):
        check_present(settings)
        open_store(located(settings, path)).clear()


def _sweep_requests(settings: Settings, database: Database) -> None:
    # A cancelled request keeps its place in its adapter's order until its pool has passed it.
    needed = RequestRow.replay | (RequestRow.status == "cancelled")
    expired = RequestRow.finished < now() - timedelta(seconds=settings.result_seconds), ~needed
    while True:
        with database.transaction() as session:
            if not (numbers := session.scalars(select(RequestRow.number).where(*expired).limit(BATCH)).all()):
                return
            dropped = delete(RequestRow).where(RequestRow.number.in_(numbers), *expired)  # numbers are reused
            freed = RequestRow.tenant, RequestRow.pool, RequestRow.kind, -func.length(RequestRow.result)
            result_sizes.add(session.connection(), session.connection().execute(dropped.returning(*freed)))
