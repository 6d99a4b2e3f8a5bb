"""Writes a request to the log: once, in its adapter's order, within its tenant's quotas.

Every training call runs these statements, so they are built once, and a pass needs only three.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, func, insert, select, update
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import ConflictError, NotFoundError
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import parts, quotas, requests, tenants
from pissa_serve.service.records.notices import INLINE_BYTES, Accepted
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import AdapterRow, PoolRow, RequestRow, new_id, now


@dataclass(frozen=True)
class Identity:
    """How a repeat is recognized. Without `seq`, a request takes the place after all that have been accepted."""

    key: str | None = None
    seq: int | None = None
    note: dict[str, Any] | None = None
    """Kept with the request, for the protocol that accepted it."""


class Entry(NamedTuple):
    """A request that has been checked."""

    payload: bytes
    tokens: int = 0
    pool: PoolRow | None = None
    """For a request that names no adapter."""
    created: str | None = None
    """The adapter that it creates."""
    holds: str | None = None
    """The stored weights that it reads."""
    large_result: bool = False


@dataclass(frozen=True)
class Submission:
    principal: Principal
    kind: Kind
    adapter: str | None
    identity: Identity
    digest: str
    check: Callable[[Session, Any], Entry]
    """Runs under the tenant's lock, and not for a repeat. It gets the `facts` and `settings` of the adapter's pool."""
    batch: str | None = None
    """The uploaded parts that it was joined from."""
    id: str = field(default_factory=lambda: new_id("request"))


_REQUESTS, _ADAPTERS, _POOLS = RequestRow.__table__.c, AdapterRow.__table__.c, PoolRow.__table__.c
_OWN = select(_REQUESTS.id).where(_REQUESTS.tenant == bindparam("tenant"))
_SAME_KEY = _OWN.where(_REQUESTS.key == bindparam("key")).scalar_subquery()
_SAME_PLACE = _OWN.where(_REQUESTS.adapter == bindparam("adapter"), _REQUESTS.seq == bindparam("seq")).scalar_subquery()
_OF_TENANT = select(
    func.coalesce(_SAME_PLACE, _SAME_KEY).label("first"),
    *quotas.QUEUE,
    quotas.CANCELLED.label("cancelled"),
    quotas.RESULT_BYTES.label("result_bytes"),
    tenants.LIMITS.label("limits"),
)
_OF_ADAPTER = (
    _OF_TENANT.add_columns(_ADAPTERS.status, _ADAPTERS.position, _ADAPTERS.last_seq, _ADAPTERS.pool)
    .add_columns(_POOLS.name, _POOLS.wanted, _POOLS.generation, _POOLS.facts, _POOLS.settings)
    .where(_ADAPTERS.id == bindparam("adapter"), _ADAPTERS.tenant == bindparam("tenant"), _POOLS.id == _ADAPTERS.pool)
)
_DIGEST = select(_REQUESTS.digest).where(_REQUESTS.id == bindparam("id"))
_APPEND = insert(RequestRow.__table__).inline()  # type: ignore[arg-type]
_ADVANCE = update(AdapterRow.__table__).where(_ADAPTERS.id == bindparam("adapter"))  # type: ignore[arg-type]


def append(session: Session, settings: Settings, tenant: str, new: Submission) -> tuple[FutureState, Accepted | None]:
    """The request and the notice for its pool, or the one that it repeats. A refusal comes before any write here."""
    connection, identity = session.connection(), new.identity
    names = {"tenant": tenant, "adapter": new.adapter, "key": identity.key, "seq": identity.seq}
    found = connection.execute(_OF_ADAPTER if new.adapter else _OF_TENANT, names).first()
    if found is None:
        raise no_adapter(new.adapter or "")
    if found.first:
        return _repeated(connection, new, found.first), None
    if new.adapter:
        _check_open(new.adapter, new.kind, found)
    entry, settings = new.check(session, found), tenants.with_limits(settings, found.limits)
    quotas.check_size(settings, entry.tokens)
    if entry.large_result:
        quotas.check_results(settings, tenant, found.result_bytes)
    if new.kind != "delete" and not (new.adapter and _awaited(found, identity.seq)):
        # Its own parts have been counted, and two uploads that counted each other's would both wait.
        held = found.queued_tokens + (0 if new.batch else found.uploaded_tokens)
        quotas.check_queue(settings, tenant, found.queued_requests, held, entry.tokens)
        quotas.check_cancelled(settings, tenant, found.cancelled)
    seq = _take_place(connection, new.adapter, found, identity.seq) if new.adapter else 0 if entry.created else None
    pool, generation = (entry.pool.id, entry.pool.generation) if entry.pool else (found.pool, found.generation)
    logged = FutureState(new.id, tenant, pool, new.kind, new.adapter or entry.created, seq, identity.note)
    columns = {name: getattr(logged, name) for name in ("id", "tenant", "pool", "kind", "adapter", "seq", "note")}
    columns |= {"key": identity.key, "digest": new.digest, "tokens": entry.tokens, "payload": entry.payload}
    connection.execute(_APPEND, columns | {"holds": entry.holds})
    if new.batch:
        parts.drop(connection, new.principal.tenant, new.batch)
    inline = entry.payload if len(entry.payload) <= INLINE_BYTES else None
    return logged, Accepted(new.id, tenant, logged.adapter, seq, new.kind, entry.tokens, generation, inline)


def no_adapter(adapter_id: str) -> NotFoundError:
    return NotFoundError(f"There is no adapter {adapter_id[:100]!r}.")


def _repeated(connection: Connection, new: Submission, first_id: str) -> FutureState:
    """It gets the first answer even if its adapter has been deleted since."""
    first = requests.read(connection, new.principal, [first_id]).get(first_id)
    digest = connection.scalar(_DIGEST, {"id": first_id})
    # A pass that an earlier release logged has no digest, since that was of its JSON.
    same = first and (digest == new.digest if digest else (first.kind, first.adapter) == (new.kind, new.adapter))
    if first is None or not (same or new.kind == "skip"):
        raise ConflictError(f"This sequence number or Idempotency-Key was used for another request, {first_id}.")
    if new.batch:
        parts.drop(connection, new.principal.tenant, new.batch)
    return first


def _check_open(adapter_id: str, kind: Kind, adapter: Any) -> None:
    if adapter.status in ("deleting", "deleted"):
        raise no_adapter(adapter_id)
    if not adapter.wanted and kind != "delete":
        raise ConflictError(f"The pool for {adapter.name} is stopped. The adapter is kept until it starts again.")


def _awaited(adapter: Any, seq: int | None) -> bool:
    """Whether later requests wait for this one, so that refusing it would keep the queue full for ever."""
    return bool(seq == adapter.position + 1 and adapter.last_seq > adapter.position + 1)


def _take_place(connection: Connection, adapter_id: str, adapter: Any, seq: int | None) -> int:
    if seq is None:
        seq = int(adapter.last_seq) + 1
    elif seq <= adapter.position:
        raise ConflictError(
            f"The turn of sequence number {seq} has passed: it came too late, or its result has expired. "
            f"The adapter is at {adapter.position}."
        )
    connection.execute(_ADVANCE, {"adapter": adapter_id, "last_seq": max(adapter.last_seq, seq), "used": now()})
    return seq
