"""Tenants for whom a pool runs nothing, since their requests kept restarting it."""

from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from pissa_serve.clients.schemas.pools import Pause
from pissa_serve.service.records.tables import PauseRow, now

PAUSE = timedelta(hours=1)


def pause(session: Session, pool_id: str, tenant: str, reason: str) -> None:
    session.merge(PauseRow(pool=pool_id, tenant=tenant, reason=reason, until=now() + PAUSE))


def resume(session: Session, pool_id: str, tenant: str) -> None:
    session.execute(delete(PauseRow).where(PauseRow.pool == pool_id, PauseRow.tenant == tenant))


def in_force(session: Session, pool_id: str) -> list[Pause]:
    query = select(PauseRow).where(PauseRow.pool == pool_id, PauseRow.until > now()).order_by(PauseRow.tenant)
    return [Pause.model_validate(row, from_attributes=True) for row in session.scalars(query)]
