"""Finds an adapter's newest in-flight weights. They can be sampled from before they have reached the store.

The ranks keep a copy from the moment that the save begins. After a crash the save is still in the log, and runs again.
"""

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.sampling import IN_FLIGHT, InFlight
from pissa_serve.service.base.places import recorded
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.database import find
from pissa_serve.service.records.entries import checkpoint_id
from pissa_serve.service.records.names import adapter_id
from pissa_serve.service.records.payloads import Frozen, unpack_payload
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, PoolRow, RequestRow


def newest_in_flight(
    session: Session, settings: Settings, principal: Principal, wanted: InFlight, pool: PoolRow
) -> Frozen | CheckpointRow:
    """A save that still waits behind other requests counts only for those who ask for it by its number."""
    adapter = find(session, AdapterRow, principal, adapter_id(session, principal, wanted.adapter), "adapter")
    if adapter.pool != pool.id:
        raise InvalidRequestError(f"The adapter {adapter.id} belongs to another pool than that of {pool.name}.")
    saves = RequestRow.adapter == adapter.id, RequestRow.kind == "save"
    due = RequestRow.status == "queued", RequestRow.seq <= max(wanted.seq, adapter.position + 1)
    queued = (
        select(RequestRow.id, RequestRow.seq, RequestRow.payload).where(*saves, *due).order_by(RequestRow.seq.desc())
    )
    under_way = [row for row in session.execute(queued).all() if _is_in_flight(row.payload)]
    if error := session.scalar(select(RequestRow.error).where(*saves, RequestRow.seq == wanted.seq)):
        raise InvalidRequestError(f"The in-flight weights were not saved: {error['message']}")
    if under_way and under_way[0].seq >= wanted.seq:
        name = checkpoint_id(under_way[0].id)
        location = recorded(settings, settings.checkpoint(adapter.tenant, name))
        dtypes = {"dtype": adapter.dtype, "expert_dtype": adapter.expert_dtype}
        return Frozen(id=name, location=location, save=under_way[0].id, **dtypes)
    stored = select(CheckpointRow).filter_by(adapter=adapter.id, format="sampler", name=IN_FLIGHT)
    if (row := session.scalar(stored.where(CheckpointRow.kept()))) is None:
        raise NotFoundError(f"The adapter {adapter.id} has no in-flight weights. They expire when they are not used.")
    if int(row.labels["seq"]) < wanted.seq:
        raise NotFoundError(f"The adapter {adapter.id} has no in-flight weights as new as its request {wanted.seq}.")
    return row


def _is_in_flight(payload: bytes | None) -> bool:
    save = unpack_payload("save", payload) if payload else None
    return save is not None and (save.format, save.name) == ("sampler", IN_FLIGHT)
