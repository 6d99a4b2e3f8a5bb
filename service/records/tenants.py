"""Each tenant's own quotas and scheduling weight. They are read at each use, so a change needs no restart."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, bindparam, select
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import NotFoundError
from pissa_serve.clients.schemas.teams import TenantChange, TenantInfo
from pissa_serve.service.base.principal import ADMIN, Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.tables import KeyRow
from pissa_serve.service.records.team_tables import TenantRow

_TENANTS = TenantRow.__table__.c
LIMITS = select(_TENANTS.limits).where(_TENANTS.name == bindparam("tenant"))
_QUOTAS = [name for name in TenantChange.model_fields if name != "weight"]


def with_limits(settings: Settings, limits: Mapping[str, Any] | None) -> Settings:
    return (
        settings.model_copy(update={name: limits[name] for name in _QUOTAS if name in limits}) if limits else settings
    )


def settings_of(connection: Connection | Session, settings: Settings, tenant: str) -> Settings:
    """The server's settings, with the tenant's own quotas."""
    return with_limits(settings, connection.scalar(LIMITS, {"tenant": tenant}))


def weights(session: Session) -> dict[str, float]:
    return {row.name: row.limits["weight"] for row in session.scalars(select(TenantRow)) if "weight" in row.limits}


def known_to(session: Session, principal: Principal) -> list[str]:
    if not principal.is_admin:
        return [principal.tenant]
    return [ADMIN, *session.scalars(select(KeyRow.tenant).distinct().order_by(KeyRow.tenant))]


def check_exists(session: Session, tenant: str) -> None:
    if tenant != ADMIN and not session.scalar(select(KeyRow.id).where(KeyRow.tenant == tenant).limit(1)):
        raise NotFoundError(f"There is no tenant {tenant!r}. A tenant exists once it has been given a key.")


def describe(session: Session, settings: Settings, tenant: str) -> TenantInfo:
    limits = session.scalar(LIMITS, {"tenant": tenant}) or {}
    defaults = {name: getattr(settings, name) for name in _QUOTAS} | {"weight": 1.0}
    return TenantInfo(tenant=tenant, changed=tuple(sorted(limits)), **defaults | limits)


def change(session: Session, tenant: str, wanted: TenantChange) -> None:
    """Call it under the tenant's lock."""
    check_exists(session, tenant)
    limits = (session.scalar(LIMITS, {"tenant": tenant}) or {}) | wanted.model_dump(exclude_unset=True)
    session.merge(TenantRow(name=tenant, limits={name: value for name, value in limits.items() if value is not None}))
    session.flush()
