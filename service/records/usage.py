"""Counts tenants' work by day, in the transaction that records the work."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from sqlalchemy import ColumnElement, func, select, text
from sqlalchemy.orm import Session

from pissa_serve.clients.schemas.usage import TenantUsage, Usage, Work
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.records import quotas, tenants
from pissa_serve.service.records.tables import UsageRow, now

_METERS = tuple(Work.model_fields)
# SQLite and PostgreSQL share this syntax, while SQLAlchemy has a construct for each.
_ADD = text(
    f"INSERT INTO usage (tenant, pool, day, {', '.join(_METERS)}) "
    f"VALUES (:tenant, :pool, :day, {', '.join(f':{name}' for name in _METERS)}) ON CONFLICT (tenant, pool, day) "
    f"DO UPDATE SET {', '.join(f'{name} = usage.{name} + excluded.{name}' for name in _METERS)}"
)


def add(session: Session, tenant: str, pool: str, amounts: Mapping[str, float]) -> None:
    add_all(session, pool, {tenant: amounts})


def add_all(session: Session, pool: str, by_tenant: Mapping[str, Mapping[str, float]]) -> None:
    blank = {"pool": pool, "day": now().date().isoformat(), **dict.fromkeys(_METERS, 0)}
    if rows := [{**blank, "tenant": tenant, **amounts} for tenant, amounts in by_tenant.items()]:
        session.connection().execute(_ADD, rows)


def totals(session: Session, by: Any, *rules: ColumnElement[bool]) -> dict[str, Work]:
    query = select(by, *(func.sum(getattr(UsageRow, name)).label(name) for name in _METERS)).where(*rules).group_by(by)
    return {row[0]: Work.model_validate(row._asdict()) for row in session.execute(query)}


def report(session: Session, principal: Principal, since: date, until: date) -> Usage:
    rules: list[ColumnElement[bool]] = [UsageRow.day.between(since.isoformat(), until.isoformat())]
    if not principal.is_admin:
        rules.append(UsageRow.tenant == principal.tenant)
    work = totals(session, UsageRow.tenant, *rules)
    rows = (
        TenantUsage(
            **dict(work.get(tenant, Work())),
            tenant=tenant,
            adapters=quotas.adapter_count(session, tenant),
            stored_bytes=quotas.stored_bytes(session, tenant),
            result_bytes=session.scalar(quotas.RESULT_BYTES, {"tenant": tenant}),
        )
        for tenant in tenants.known_to(session, principal)
    )
    return Usage(caller=principal.tenant, tenants=tuple(rows))
