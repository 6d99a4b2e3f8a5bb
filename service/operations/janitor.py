"""Removes what has expired or been deleted: files first, so that a record is never lost before them."""

from datetime import timedelta

from sqlalchemy import delete, exists, select, update

from pissa_serve.actors.storage.store import open_store
from pissa_serve.service.base.background import logged
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import parts
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, RequestRow, now

BATCH = 1000
"""Rows in one transaction, which makes other writers wait."""


def sweep(settings: Settings, database: Database) -> None:
    """Several replicas may do this at once."""
    _sweep_requests(settings, database)
    with database.connection() as connection:
        parts.sweep(connection)
    with database.transaction() as session:
        checkpoints = session.scalars(select(CheckpointRow).where(CheckpointRow.expires <= now()).limit(BATCH)).all()
        unswept = AdapterRow.status == "deleted", AdapterRow.snapshot_seq >= 0
        adapters = session.scalars(select(AdapterRow).where(*unswept).limit(BATCH)).all()
    for checkpoint in checkpoints:
        with logged("janitor"):
            open_store(checkpoint.location).clear()
            with database.transaction() as session:
                session.execute(delete(CheckpointRow).where(CheckpointRow.id == checkpoint.id))
    for adapter in adapters:
        with logged("janitor"):
            open_store(settings.snapshots(adapter.tenant, adapter.id)).clear()
            with database.transaction() as session:
                session.execute(update(AdapterRow).where(AdapterRow.id == adapter.id).values(snapshot_seq=-1))
    # A deleted adapter's record stays while a repeat of one of its requests can still be answered.
    forgotten = AdapterRow.snapshot_seq < 0, ~exists().where(RequestRow.adapter == AdapterRow.id)
    with database.transaction() as session:
        session.execute(delete(AdapterRow).where(AdapterRow.status == "deleted", *forgotten))


def _sweep_requests(settings: Settings, database: Database) -> None:
    # A cancelled request keeps its place in its adapter's order until its pool has passed it.
    needed = RequestRow.replay | (RequestRow.status == "cancelled")
    expired = RequestRow.finished < now() - timedelta(seconds=settings.result_seconds), ~needed
    while True:
        with database.transaction() as session:
            if not (numbers := session.scalars(select(RequestRow.number).where(*expired).limit(BATCH)).all()):
                return
            session.execute(delete(RequestRow).where(RequestRow.number.in_(numbers), *expired))  # numbers are reused
