"""The log as a coordinator reads and writes it. Every write can be repeated, so each is retried until it succeeds."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

from sqlalchemy import ColumnElement, Row, Select, exists, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import ConflictError, JobCancelledError, NotFoundError, PissaError
from pissa_serve.service.base.logs import about, logger
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import history, pauses, quotas, tenants
from pissa_serve.service.records.database import Database, is_outage
from pissa_serve.service.records.endings import answer_values, was_cancelled, write_endings
from pissa_serve.service.records.entries import Ending, Gradient, Logged, Standing
from pissa_serve.service.records.holds import read_holds
from pissa_serve.service.records.notices import Ended
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, PoolRow, RequestRow, now
from pissa_serve.service.records.views import adapter_info, checkpoint_info

BATCH = 500
"""Ids in one query."""
Result = TypeVar("Result")
Query: TypeAlias = "Select[*tuple[Any, ...]]"
AnyRow: TypeAlias = "Row[*tuple[Any, ...]]"
_OPEN = RequestRow.status.in_(("queued", "cancelled"))
_LOGGED = select(
    *(getattr(RequestRow, name) for name in ("id", "tenant", "adapter", "seq", "kind", "tokens", "status", "replay")),
    RequestRow.crashes,
    RequestRow.shared_crashes,
).order_by(RequestRow.number)


class Journal:
    def __init__(
        self, settings: Settings, database: Database, pool: PoolRow, publish: Callable[[Sequence[Ended]], None]
    ) -> None:
        self._settings, self._database, self._pool, self._publish = settings, database, pool, publish
        self._current = exists().where(PoolRow.id == pool.id, PoolRow.generation == pool.generation)
        """What was accepted after the pool was started anew is for the next coordinator."""

    def open_requests(self) -> dict[str, bool]:
        """The ids of those whose turn has yet to come, oldest first, and whether each has been cancelled."""
        query = select(RequestRow.id, RequestRow.status).where(_OPEN, RequestRow.pool == self._pool.id)
        return {row.id: row.status == "cancelled" for row in self._rows(query.order_by(RequestRow.number))}

    def requests(self, ids: Sequence[str]) -> list[Logged]:
        """Those among them whose turn has yet to come."""
        inherited = (RequestRow.created < (self._pool.started or now())).label("inherited")
        query = _LOGGED.add_columns(inherited).where(_OPEN, self._current)
        return list(map(_logged, self._among(query, RequestRow.id, ids)))

    def to_replay(self, adapter_id: str) -> list[Logged]:
        return list(map(_logged, self._rows(_LOGGED.where(RequestRow.adapter == adapter_id, RequestRow.replay))))

    def payloads(self, ids: Sequence[str]) -> dict[str, bytes]:
        """A request that has been cancelled has none."""
        query = select(RequestRow.id, RequestRow.payload).where(RequestRow.payload.is_not(None))
        return {row.id: row.payload for row in self._among(query, RequestRow.id, ids)}

    def outcome(self, request_id: str) -> tuple[str | None, dict[str, Any] | None]:
        """Its status and its error. It has neither once it has been swept from the log."""
        rows = self._rows(select(RequestRow.status, RequestRow.error).where(RequestRow.id == request_id))
        return (rows[0].status, rows[0].error) if rows else (None, None)

    def standings(self, adapter_ids: Sequence[str]) -> dict[str, Standing]:
        query = select(AdapterRow.id, AdapterRow.position, AdapterRow.pending_passes, AdapterRow.missing_pass)
        rows = self._among(query, AdapterRow.id, adapter_ids)
        return {row.id: Standing(row.position, Gradient(row.pending_passes, row.missing_pass)) for row in rows}

    def adapter(self, adapter_id: str) -> AdapterRow:
        return self._retried(lambda session: _adapter(session, adapter_id))

    def is_held(self, path: str) -> bool:
        return self._retried(lambda session: read_holds(session, self._settings)).cover(path)

    def paused_tenants(self) -> set[str]:
        return {pause.tenant for pause in self._retried(lambda session: pauses.in_force(session, self._pool.id))}

    def weights(self) -> dict[str, float]:
        """By tenant, those that are not the default."""
        return self._retried(tenants.weights)

    def finish(self, endings: Sequence[Ending]) -> set[str]:
        """One commit for all. Gives the ids of those that had been cancelled meanwhile."""
        ended = self._retried(lambda session: write_endings(session, self._pool.id, endings))
        self._publish(ended)
        for ending in endings:
            if isinstance(ending.result, PissaError):
                with about(tenant=ending.request.tenant, future=ending.request.id):
                    logger.warning("A request failed: %s", ending.result)
        return {each.id for each in ended if was_cancelled(each)}

    def reserve(self, request: Logged, size: int) -> None:
        """Count an adapter's snapshot before there is one. Raises if the tenant has no room."""

        def write(session: Session) -> None:
            quotas.check_storage(session, self._settings, request.tenant, size)
            _change_adapter(session, request.adapter, {"size": size})

        self._retried(write, lock=request.tenant)

    def finish_start(self, request: Logged, values: dict[str, Any], gradient: Gradient) -> None:
        """A creation or a load, whose state is now in the adapter's seed or snapshot. Raises if it was cancelled."""

        def write(session: Session) -> Ending:
            _change_adapter(session, request.adapter, values | {"snapshot_seq": request.seq})
            row = _adapter(session, request.adapter)
            row.status = "ready" if row.status == "creating" else row.status
            info = adapter_info(row, self._pool, "device")
            return Ending(request, info, gradient=gradient, point={"step": row.step})

        self._finish_with(request, write)

    def finish_save(self, request: Logged, values: dict[str, Any], overwrite: bool) -> None:
        """Raises, and records nothing, if it was cancelled, the name is taken or the tenant has no room."""

        def write(session: Session) -> Ending:
            row = CheckpointRow(**values, created=now())
            namesakes = select(CheckpointRow).filter_by(adapter=row.adapter, format=row.format, name=row.name)
            for old in session.scalars(namesakes.where(CheckpointRow.kept())).all() if row.name else ():
                if not overwrite:
                    raise ConflictError(f"The adapter's checkpoint {old.id} has the name {row.name!r}. See overwrite.")
                old.expires = now()
            quotas.check_storage(session, self._settings, row.tenant, row.size)
            session.add(row)
            return Ending(request, checkpoint_info(self._settings, row, self._pool.name))

        self._finish_with(request, write)

    def end_adapter(self, adapter_id: str, tenant: str, error: PissaError | None) -> None:
        ids = self._retried(lambda session: end_adapter(session, adapter_id, self._pool, error), lock=tenant)
        self._publish([Ended(each) for each in ids])

    def record_snapshot(self, adapter_id: str, tenant: str, values: dict[str, Any]) -> None:
        self._retried(lambda session: _change_adapter(session, adapter_id, values), lock=tenant)

    def close_gap(self, after: int, following: Logged) -> bool:
        """Give up on the numbers in between. False if one of them has just been accepted."""
        last = following.seq - 1
        within = RequestRow.adapter == following.adapter, RequestRow.seq > after, RequestRow.seq <= last

        def write(session: Session) -> bool:
            if empty := session.scalar(select(RequestRow.id).where(*within).limit(1)) is None:
                _change_adapter(session, following.adapter, {"position": last, "missing_pass": True})
            return empty

        return self._retried(write, lock=following.tenant)

    def blame(self, requests: Sequence[Logged], cause: str) -> None:
        """The ranks were lost while exactly these ran."""

        def write_alone(session: Session) -> None:
            [request] = requests
            session.execute(update(RequestRow).where(RequestRow.id == request.id).values(crashes=request.crashes + 1))
            # It explains the crashes that it shared, so the others need no longer run alone.
            suspected = _OPEN, RequestRow.pool == self._pool.id, RequestRow.shared_crashes > 0
            session.execute(update(RequestRow).where(*suspected).values(shared_crashes=0))
            pauses.pause_if_due(session, self._pool.id, request, cause)

        def write_shared(session: Session) -> None:
            for request in requests:
                row = update(RequestRow).where(RequestRow.id == request.id)
                session.execute(row.values(shared_crashes=request.shared_crashes + 1))

        self._retried(write_alone if len(requests) == 1 else write_shared)

    def _finish_with(self, request: Logged, write: Callable[[Session], Ending]) -> None:
        """Its other changes and its ending are one transaction, for which a cancel must wait."""

        def write_all(session: Session) -> list[Ended]:
            status = session.scalar(select(RequestRow.status).where(RequestRow.id == request.id).with_for_update())
            if status == "succeeded":  # an earlier attempt of this commit
                return [Ended(request.id)]
            if status != "queued":
                raise JobCancelledError("The request was cancelled.")
            return write_endings(session, self._pool.id, [write(session)])

        self._publish(self._retried(write_all, lock=request.tenant))

    def _among(self, query: Query, column: Any, ids: Sequence[str]) -> list[AnyRow]:
        batches = (ids[start : start + BATCH] for start in range(0, len(ids), BATCH))
        return [row for batch in batches for row in self._rows(query.where(column.in_(batch)))]

    def _rows(self, query: Query) -> Sequence[AnyRow]:
        return self._retried(lambda session: session.connection().execute(query).all())

    def _retried(self, action: Callable[[Session], Result], lock: str = "") -> Result:
        while True:
            scope: AbstractContextManager[Session] = (
                self._database.locked(lock) if lock else self._database.transaction()
            )
            try:
                with scope as session:
                    return action(session)
            except SQLAlchemyError as error:
                if not is_outage(error):
                    raise
                logger.error("The pool waits for its database: %s", getattr(error, "orig", error))
                time.sleep(1)


def end_adapter(session: Session, adapter_id: str, pool: PoolRow, error: PissaError | None = None) -> Collection[str]:
    """Mark it deleted, answer all that it has queued and give their ids. `error` is why it could not be created."""
    own = RequestRow.adapter == adapter_id
    ids = session.scalars(select(RequestRow.id).where(own, _OPEN).with_for_update()).all()
    row = _adapter(session, adapter_id)
    row.status, row.name = "deleted", None
    queued = update(RequestRow).where(own, RequestRow.status == "queued")
    deleted, gone = adapter_info(row, pool), error or NotFoundError(f"The adapter {adapter_id} was deleted.")
    session.execute(queued.where(RequestRow.kind == "delete").values(answer_values(deleted, False, now())))
    session.execute(queued.values(answer_values(gone, False, now())))
    session.execute(update(RequestRow).where(own, RequestRow.status == "cancelled").values(status="failed"))
    _trim(session, adapter_id)
    history.trim(session, adapter_id)
    return ids


def _logged(row: AnyRow) -> Logged:
    values: dict[str, Any] = row._asdict() | {"adapter": row.adapter or "", "seq": row.seq or 0}
    status = values.pop("status")
    return Logged(**values, cancelled=status == "cancelled", failed=status == "failed")


def _adapter(session: Session, adapter_id: str) -> AdapterRow:
    return session.scalars(select(AdapterRow).where(AdapterRow.id == adapter_id)).one()


def _change_adapter(session: Session, adapter_id: str, values: dict[str, Any]) -> None:
    session.execute(update(AdapterRow).where(AdapterRow.id == adapter_id).values(values))
    if "snapshot_seq" in values:
        _trim(session, adapter_id, RequestRow.seq <= values["snapshot_seq"])
        history.trim(session, adapter_id, values["snapshot_seq"])


def _trim(session: Session, adapter_id: str, *rules: ColumnElement[bool]) -> None:
    kept = update(RequestRow).where(RequestRow.adapter == adapter_id, RequestRow.replay, *rules)
    session.execute(kept.values(replay=False, payload=None))
