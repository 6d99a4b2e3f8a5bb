"""What a principal can do with saved checkpoints and exports."""

from contextlib import suppress

from sqlalchemy.orm import Session

from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import NotFoundError, StorageError
from pissa_serve.clients.schemas.base import Page
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo, Format
from pissa_serve.service.base.places import located
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.janitor import clear_checkpoints
from pissa_serve.service.records import names
from pissa_serve.service.records.database import Database, find, newest_first
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import CheckpointRow, now, visible
from pissa_serve.service.records.views import checkpoint_info


def kept_checkpoint(session: Session, principal: Principal, reference: str) -> CheckpointRow:
    """One that the principal may read, by its id or as `ADAPTER@NAME`."""
    return _kept(_find(session, principal, reference, shared=True))


def own_checkpoint(session: Session, principal: Principal, reference: str) -> CheckpointRow:
    """One that it may change."""
    return _kept(_find(session, principal, reference, shared=False))


def _find(session: Session, principal: Principal, reference: str, shared: bool) -> CheckpointRow:
    checkpoint_id = names.checkpoint_id(session, principal, reference)
    return find(session, CheckpointRow, principal, checkpoint_id, "checkpoint", shared=shared)


def _kept(row: CheckpointRow) -> CheckpointRow:
    if row.expires and row.expires <= now():
        raise NotFoundError(f"There is no checkpoint {row.id!r}.")
    return row


class Checkpoints:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database, self._pools = settings, database, PoolRecords(database)

    def get(self, principal: Principal, checkpoint_id: str) -> CheckpointInfo:
        with self._database.transaction() as session:
            row = kept_checkpoint(session, principal, checkpoint_id)
        return checkpoint_info(self._settings, row, self._pools.get(row.pool).name)

    def page(
        self,
        principal: Principal,
        limit: int,
        after: str | None,
        *,
        adapter: str | None = None,
        name: str | None = None,
        format: Format | None = None,
    ) -> Page[CheckpointInfo]:
        filters = {"name": name, "format": format}
        query = visible(CheckpointRow, principal).where(CheckpointRow.kept())
        query = query.filter_by(**{column: value for column, value in filters.items() if value is not None})
        with self._database.transaction() as session:
            if adapter is not None:
                query = query.filter_by(adapter=names.adapter_id(session, principal, adapter))
            rows, following = newest_first(session, CheckpointRow, query, limit, after)
        models = {pool.id: pool.name for pool in self._pools.all()}
        return Page(items=tuple(checkpoint_info(self._settings, row, models[row.pool]) for row in rows), next=following)

    def delete(self, principal: Principal, checkpoint_id: str) -> CheckpointInfo:
        """Deleting it again gives the same answer until its record is swept away."""
        with self._database.transaction() as session:
            row = _find(session, principal, checkpoint_id, shared=False)
            row.expires = min(row.expires or now(), now())
        with suppress(StorageError):  # the janitor tries again
            clear_checkpoints(self._settings, self._database, [row])
        return checkpoint_info(self._settings, row, self._pools.get(row.pool).name)

    def store_with(self, principal: Principal, checkpoint_id: str, path: str) -> ObjectStore:
        """The checkpoint's store, if it has a file at this path."""
        with self._database.transaction() as session:
            row = kept_checkpoint(session, principal, checkpoint_id)
        if path not in row.files:
            raise NotFoundError(f"The checkpoint {row.id} has no file {path[:200]!r}.")
        return open_store(located(self._settings, row.location))
