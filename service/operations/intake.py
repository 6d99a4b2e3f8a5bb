"""Writes requests to the log: once each, in their adapter's order, within the tenant's quotas."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import ConflictError, NotFoundError, PissaError
from pissa_serve.clients.schemas.base import Schema
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.service.base.logs import learn
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import quotas
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.tables import AdapterRow, RequestRow, new_id, now

Found = TypeVar("Found")


@dataclass(frozen=True)
class Identity:
    """How a repeat is recognized. Without `seq`, a request takes the place after all that have been accepted."""

    key: str | None = None
    seq: int | None = None
    note: dict[str, Any] | None = None
    """Kept with the request, for the protocol that accepted it."""


@dataclass(frozen=True)
class Entry:
    """A request that has been checked."""

    pool: str
    payload: Schema
    tokens: int = 0
    adapter: AdapterRow | None = None


class Intake:
    def __init__(self, settings: Settings, database: Database, coordinators: Coordinators) -> None:
        self._settings, self._database, self._coordinators = settings, database, coordinators

    def accept(
        self,
        tenant: str,
        kind: Kind,
        request: Schema,
        identity: Identity,
        check: Callable[[Session], Entry],
        adapter_id: str | None = None,
    ) -> RequestRow:
        """The new row, or the one that this repeats. `check` runs under the tenant's lock, and only for a new one."""
        text = request.model_dump_json(exclude_defaults=True).encode()
        digest = hashlib.sha256(f"{kind} {adapter_id} {identity.seq} ".encode() + text).hexdigest()
        with self._database.locked(tenant) as session:
            if first := _first(session, tenant, adapter_id, identity):
                if first.digest != digest and kind != "skip":
                    raise ConflictError(
                        f"This sequence number or Idempotency-Key was used for another request, {first.id}."
                    )
                return first
            entry = check(session)
            quotas.check_size(self._settings, entry.tokens)
            if kind != "delete" and not _awaited(entry.adapter, identity.seq):
                quotas.check_queue(session, self._settings, tenant, entry.tokens)
            row = RequestRow(
                id=new_id("request"),
                tenant=tenant,
                pool=entry.pool,
                adapter=entry.adapter and entry.adapter.id,
                seq=_place(entry.adapter, identity.seq) if entry.adapter else None,
                key=identity.key,
                digest=digest,
                kind=kind,
                tokens=entry.tokens,
                note=identity.note,
                error=None,
                payload=text if entry.payload is request else entry.payload.model_dump_json().encode(),
            )
            session.add(row)
        learn(future=row.id, adapter=row.adapter)
        self._coordinators.announce(row.pool, row.id)
        return row


def looked_up(find: Callable[[], Found]) -> Callable[[], Found]:
    """Look now, outside the tenant's lock, but raise only in a `check`: a repeat gets its first answer regardless."""
    try:
        found = find()
    except PissaError as error:

        def refuse(error: PissaError = error) -> Found:
            raise error

        return refuse
    return lambda: found


def _first(session: Session, tenant: str, adapter_id: str | None, identity: Identity) -> RequestRow | None:
    own, row = select(RequestRow).where(RequestRow.tenant == tenant), None
    if identity.seq is not None:
        row = session.scalar(own.where(RequestRow.adapter == adapter_id, RequestRow.seq == identity.seq))
    if row is None and identity.key is not None:
        row = session.scalar(own.where(RequestRow.key == identity.key))
    return row


def _awaited(adapter: AdapterRow | None, seq: int | None) -> bool:
    """Whether later requests wait for this one, so that refusing it would keep the queue full for ever."""
    return adapter is not None and seq == adapter.position + 1 and adapter.last_seq > adapter.position + 1


def _place(adapter: AdapterRow, seq: int | None) -> int:
    if seq is None:
        seq = adapter.last_seq + 1
    elif seq <= adapter.position:
        raise ConflictError(
            f"The turn of sequence number {seq} has passed: it came too late, or its result has expired. "
            f"The adapter is at {adapter.position}."
        )
    adapter.last_seq, adapter.used = max(adapter.last_seq, seq), now()
    return seq


def open_adapter(session: Session, adapter_id: str) -> AdapterRow:
    """An adapter that still takes requests."""
    row = session.scalar(select(AdapterRow).where(AdapterRow.id == adapter_id))
    if row is None or row.status in ("deleting", "deleted"):
        raise NotFoundError(f"There is no adapter {adapter_id!r}.")
    return row
