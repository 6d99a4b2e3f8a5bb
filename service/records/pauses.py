"""Tenants for whom a pool runs nothing, since their requests kept restarting it."""

from datetime import timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from pissa_serve.clients.schemas.pools import Pause
from pissa_serve.service.base.logs import logger
from pissa_serve.service.records.entries import Logged
from pissa_serve.service.records.tables import PauseRow, RequestRow, now

PAUSE = timedelta(hours=1)
MAX_CRASHES = 6
"""So many within a pause's length lead to one. Each request that is given up has caused two."""


def pause_if_due(session: Session, pool_id: str, request: Logged, cause: str) -> None:
    """After a crash over this request alone. Requests that succeeded in the end are not held against their tenant."""
    recent = RequestRow.finished.is_(None) | (RequestRow.finished > now() - PAUSE)
    own = RequestRow.tenant == request.tenant, RequestRow.pool == pool_id, RequestRow.status != "succeeded"
    crashes = session.scalar(select(func.sum(RequestRow.crashes)).where(*own, recent)) or 0
    if crashes >= MAX_CRASHES:
        reason = (
            f"Its requests brought the ranks down {crashes} times within an hour, each running alone. "
            f"The last was the {request.kind} {request.id}: {cause}"
        )
        session.merge(PauseRow(pool=pool_id, tenant=request.tenant, reason=reason, until=now() + PAUSE))
        logger.error("The tenant %s is paused. %s", request.tenant, reason)


def resume(session: Session, pool_id: str, tenant: str) -> None:
    session.execute(delete(PauseRow).where(PauseRow.pool == pool_id, PauseRow.tenant == tenant))


def in_force(session: Session, pool_id: str) -> list[Pause]:
    query = select(PauseRow).where(PauseRow.pool == pool_id, PauseRow.until > now()).order_by(PauseRow.tenant)
    return [Pause.model_validate(row, from_attributes=True) for row in session.scalars(query)]
