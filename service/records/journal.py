"""The log as a coordinator reads and writes it. Every write can be repeated, so each is retried until it succeeds."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, bindparam, exists, select, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import ConflictError, NotFoundError, PissaError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.base.logs import about, logger
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.lanes import Lane, Ticket
from pissa_serve.service.records import history, quotas, usage
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.payloads import PAYLOADS
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, PoolRow, RequestRow, now
from pissa_serve.service.records.views import adapter_info, checkpoint_info

BATCH = 500
Result = TypeVar("Result")
_ANSWER = update(RequestRow).where(RequestRow.id == bindparam("request"), RequestRow.status == "queued")
_ADVANCE = update(AdapterRow).where(AdapterRow.id == bindparam("adapter"), AdapterRow.position < bindparam("seq"))


@dataclass(frozen=True)
class Outcome:
    ticket: Ticket
    result: Answer | PissaError | None
    changed: bool = False
    """Whether rebuilding the adapter needs it."""
    adapter: dict[str, Any] | None = None
    """New values for the adapter's record."""
    point: dict[str, Any] | None = None
    """For the adapter's history."""
    used: dict[str, int] | None = None
    """For the tenant's usage."""


class Journal:
    def __init__(self, settings: Settings, database: Database, pool: PoolRow, ended: Callable[[str], None]) -> None:
        self._settings, self._database, self._pool, self._ended = settings, database, pool, ended
        self._queued = RequestRow.status == "queued", RequestRow.pool == pool.id
        self._current = exists().where(PoolRow.id == pool.id, PoolRow.generation == pool.generation)
        """What was accepted after the pool was started anew is for the next coordinator."""
        self.open: set[str] = set()
        """The requests that have been handed out and have no outcome yet."""

    def take(self, announced: Collection[str] | None = None) -> list[Ticket]:
        """These requests, or all that are queued, unless they have been taken before."""
        if announced is None:
            query = select(RequestRow.id).where(*self._queued).order_by(RequestRow.number)
            announced = self._retried(lambda session: session.scalars(query).all())
        new = [each for each in dict.fromkeys(announced) if each not in self.open]
        batches = (new[start : start + BATCH] for start in range(0, len(new), BATCH))
        tickets = [ticket for batch in batches for ticket in self._tickets(RequestRow.id.in_(batch), self._current)]
        tickets = [ticket for ticket in tickets if not ticket.replay]
        self.open.update(ticket.id for ticket in tickets)
        return tickets

    def to_replay(self, adapter_id: str) -> list[Ticket]:
        return self._tickets(RequestRow.adapter == adapter_id, RequestRow.replay)

    def payload(self, ticket: Ticket) -> Any:
        query = select(RequestRow.payload).where(RequestRow.id == ticket.id)
        return PAYLOADS[ticket.kind].model_validate_json(self._retried(lambda session: session.scalar(query)) or b"")

    def adapter(self, adapter_id: str) -> AdapterRow:
        return self._retried(lambda session: _adapter(session, adapter_id))

    def finish(self, outcomes: Iterable[Outcome]) -> None:
        """One commit for all. A replayed request keeps its first answer."""
        fresh = [outcome for outcome in outcomes if not outcome.ticket.replay]

        def write(session: Session) -> None:
            used: dict[str, Counter[str]] = defaultdict(Counter)
            for outcome in fresh:
                if _finish(session, outcome) and outcome.used:
                    used[outcome.ticket.tenant].update(outcome.used)
            for tenant, amounts in used.items():
                usage.add(session, tenant, self._pool.id, amounts)

        self._conclude([outcome.ticket for outcome in fresh], write)
        for outcome in fresh:
            if isinstance(outcome.result, PissaError):
                with about(tenant=outcome.ticket.tenant, future=outcome.ticket.id):
                    logger.warning("A request failed: %s", outcome.result)

    def reserve(self, lane: Lane, size: int) -> None:
        """Count an adapter's snapshot before there is one. Raises if the tenant has no room."""

        def write(session: Session) -> None:
            quotas.check_storage(session, self._settings, lane.tenant, size)
            _change_adapter(session, lane.id, {"size": size})

        self._retried(write, lock=lane.tenant)

    def finish_start(self, ticket: Ticket, values: dict[str, Any]) -> None:
        """A creation or a load, whose state is now in the adapter's seed or snapshot."""

        def write(session: Session) -> None:
            _change_adapter(session, ticket.adapter, values | {"position": ticket.seq, "snapshot_seq": ticket.seq})
            row = _adapter(session, ticket.adapter)
            row.status = "ready" if row.status == "creating" else row.status
            _finish(session, Outcome(ticket, adapter_info(row, self._pool.name, "device"), point={"step": row.step}))

        self._conclude([ticket], write, lock=ticket.tenant)

    def finish_save(self, ticket: Ticket, values: dict[str, Any], overwrite: bool) -> None:
        """Raises, and records nothing, if the name is taken or the tenant has no room."""

        def write(session: Session) -> None:
            if session.scalar(select(CheckpointRow.id).where(CheckpointRow.id == values["id"])):
                return
            row = CheckpointRow(**values, created=now())
            namesakes = select(CheckpointRow).filter_by(adapter=row.adapter, format=row.format, name=row.name)
            for old in session.scalars(namesakes.where(CheckpointRow.kept())).all() if row.name else ():
                if not overwrite:
                    raise ConflictError(f"The adapter's checkpoint {old.id} has the name {row.name!r}. See overwrite.")
                old.expires = now()
            quotas.check_storage(session, self._settings, row.tenant, row.size)
            session.add(row)
            _finish(session, Outcome(ticket, checkpoint_info(row, self._pool.name)))

        self._conclude([ticket], write, lock=ticket.tenant)

    def end_adapter(self, lane: Lane, error: PissaError | None = None) -> None:
        self._conclude(lane.tickets, lambda s: end_adapter(s, lane.id, self._pool.name, error), lock=lane.tenant)

    def record_snapshot(self, lane: Lane, values: dict[str, Any]) -> None:
        self._retried(lambda session: _change_adapter(session, lane.id, values), lock=lane.tenant)

    def close_gap(self, lane: Lane) -> None:
        """Give up on the numbers before the lane's first request, unless one of them has just been accepted."""
        last = lane.tickets[0].seq - 1
        within = RequestRow.adapter == lane.id, RequestRow.seq > lane.position, RequestRow.seq <= last

        def write(session: Session) -> bool:
            if empty := session.scalar(select(RequestRow.id).where(*within).limit(1)) is None:
                _change_adapter(session, lane.id, {"position": last})
            return empty

        if self._retried(write, lock=lane.tenant):
            lane.position = last

    def blame(self, tickets: Sequence[Ticket]) -> None:
        def write(session: Session) -> None:
            for ticket in tickets:
                session.execute(update(RequestRow).where(RequestRow.id == ticket.id).values(crashes=ticket.crashes + 1))

        self._retried(write)

    def _tickets(self, *rules: ColumnElement[bool] | Any) -> list[Ticket]:
        names = ("id", "tenant", "adapter", "seq", "kind", "tokens", "crashes", "replay")
        query = select(*(getattr(RequestRow, name) for name in names)).order_by(RequestRow.number)
        query = query.where(*rules, (RequestRow.status == "queued") | RequestRow.replay)
        rows = self._retried(lambda session: session.execute(query).all())
        return [
            Ticket(r.id, r.tenant, r.adapter or "", r.seq or 0, r.kind, r.tokens, r.crashes, r.replay) for r in rows
        ]

    def _conclude(self, tickets: Sequence[Ticket], write: Callable[[Session], None], lock: str = "") -> None:
        if tickets:
            self._retried(write, lock)
        for ticket in tickets:
            self.open.discard(ticket.id)
            self._ended(ticket.id)

    def _retried(self, action: Callable[[Session], Result], lock: str = "") -> Result:
        while True:
            scope: AbstractContextManager[Session] = (
                self._database.locked(lock) if lock else self._database.transaction()
            )
            try:
                with scope as session:
                    return action(session)
            except OperationalError as error:
                logger.error("The pool waits for its database: %s", error.orig)
                time.sleep(1)


def end_adapter(session: Session, adapter_id: str, model: str, error: PissaError | None = None) -> None:
    """Mark it deleted and answer all that it has queued. `error` is why it could not be created."""
    row = _adapter(session, adapter_id)
    row.status, row.name = "deleted", None
    queued = update(RequestRow).where(RequestRow.adapter == adapter_id, RequestRow.status == "queued")
    session.execute(queued.where(RequestRow.kind == "delete").values(_ending(adapter_info(row, model))))
    session.execute(queued.values(_ending(error or NotFoundError(f"The adapter {adapter_id} was deleted."))))
    _trim(session, adapter_id)
    history.trim(session, adapter_id)


def _adapter(session: Session, adapter_id: str) -> AdapterRow:
    return session.scalars(select(AdapterRow).where(AdapterRow.id == adapter_id)).one()


def _ending(result: Answer | PissaError | None, changed: bool = False) -> dict[str, Any]:
    values = {"finished": now(), "replay": True} if changed else {"finished": now(), "payload": None}
    if isinstance(result, PissaError):
        problem = Problem(code=result.code, message=redact(Problem.of(result).message))
        return values | {"status": "failed", "error": problem.model_dump()}
    return values | {"status": "succeeded", "result": result and result.model_dump_json().encode()}


def _finish(session: Session, outcome: Outcome) -> bool:
    """False if the request had its answer already."""
    ticket, connection = outcome.ticket, session.connection()
    if not connection.execute(_ANSWER, {"request": ticket.id, **_ending(outcome.result, outcome.changed)}).rowcount:
        return False
    if ticket.adapter:
        values = {"adapter": ticket.adapter, "seq": ticket.seq, "position": ticket.seq, **(outcome.adapter or {})}
        connection.execute(_ADVANCE, values)
    if outcome.point is not None:
        history.add(session, ticket.adapter, ticket.seq, outcome.point)
    return True


def _change_adapter(session: Session, adapter_id: str, values: dict[str, Any]) -> None:
    session.execute(update(AdapterRow).where(AdapterRow.id == adapter_id).values(values))
    if "snapshot_seq" in values:
        _trim(session, adapter_id, RequestRow.seq <= values["snapshot_seq"])
        history.trim(session, adapter_id, values["snapshot_seq"])


def _trim(session: Session, adapter_id: str, *rules: ColumnElement[bool]) -> None:
    kept = update(RequestRow).where(RequestRow.adapter == adapter_id, RequestRow.replay, *rules)
    session.execute(kept.values(replay=False, payload=None))
