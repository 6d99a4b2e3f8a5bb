"""The log as the API reads it, and the cancelling of a request."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, func, select, update

from pissa_serve.clients.errors import ConflictError, JobCancelledError, NotFoundError
from pissa_serve.clients.schemas.futures import FutureStatus, Kind
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.records.database import plausible
from pissa_serve.service.records.tables import RequestRow, now

SMALL_RESULT_BYTES = 2**13
"""A larger result is read only when it is about to be sent."""


class FutureState(NamedTuple):
    """A request in the log, as clients see it."""

    id: str
    tenant: str
    pool: str
    kind: Kind
    adapter: str | None
    seq: int | None
    note: dict[str, Any] | None
    status: FutureStatus = "queued"
    error: dict[str, str] | None = None
    result: bytes | None = None
    """MessagePack."""
    result_bytes: int = 0
    """The size of the result, whether or not it has been read."""

    def visible_to(self, principal: Principal) -> bool:
        return principal.is_admin or principal.tenant == self.tenant


_REQUESTS = RequestRow.__table__.c
_SIZE = func.length(_REQUESTS.result)
_LOGGED = select(
    *(_REQUESTS[name] for name in ("id", "tenant", "pool", "kind", "adapter", "seq", "note")),
    case((_REQUESTS.status == "cancelled", "failed"), else_=_REQUESTS.status),
    _REQUESTS.error,
    case((_SIZE <= SMALL_RESULT_BYTES, _REQUESTS.result)),
    func.coalesce(_SIZE, 0),
).where(_REQUESTS.id.in_(bindparam("ids", expanding=True)))
_RESULTS = select(_REQUESTS.id, _REQUESTS.result).where(_REQUESTS.id.in_(bindparam("ids", expanding=True)))


def read(connection: Connection, principal: Principal, ids: Collection[str]) -> dict[str, FutureState]:
    """Those that exist. Somebody else's cannot be told from one that does not."""
    rows = connection.execute(_LOGGED, {"ids": list(filter(plausible, ids))}).all()
    return {request.id: request for request in map(FutureState._make, rows) if request.visible_to(principal)}


def read_results(connection: Connection, ids: Collection[str]) -> dict[str, bytes]:
    return {row.id: row.result for row in connection.execute(_RESULTS, {"ids": list(ids)})}


def unknown(request_id: str) -> NotFoundError:
    return NotFoundError(f"There is no future {request_id[:100]!r}.")


def cancel(connection: Connection, principal: Principal, request_id: str) -> FutureState:
    """One statement decides between this and the pool's outcome. A request that has ended stays as it is."""
    request = read(connection, principal, [request_id]).get(request_id)
    if request is None:
        raise unknown(request_id)
    if request.kind == "delete":
        raise ConflictError("A deletion cannot be cancelled.")
    if request.status != "queued":
        return request
    error = Problem.of(JobCancelledError("The request was cancelled.")).model_dump()
    still_queued = update(RequestRow).where(RequestRow.id == request_id, RequestRow.status == "queued")
    connection.execute(still_queued.values(status="cancelled", error=error, finished=now(), payload=None))
    return read(connection, principal, [request_id])[request_id]
