"""The tables. A change here needs a migration in `migrations/versions`."""

import secrets
from datetime import UTC, datetime
from typing import Any, ClassVar, TypeVar

from sqlalchemy import JSON, DateTime, Dialect, MetaData, Select, String, Text, TypeDecorator, UniqueConstraint, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from pissa_serve.clients.schemas.jobs import JobStatus
from pissa_serve.service.principal import Principal


def now() -> datetime:
    return datetime.now(UTC)


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite forgets the time zone, and PostgreSQL answers in its own."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={"pk": "pk_%(table_name)s", "ix": "ix_%(column_0_label)s", "uq": "uq_%(column_0_label)s"}
    )
    type_annotation_map: ClassVar = {datetime: UtcDateTime, dict[str, Any]: JSON(none_as_null=True), str: Text}


class Owned(Base):
    """What every record has."""

    __abstract__ = True

    number: Mapped[int] = mapped_column(primary_key=True)
    """The order of creation."""
    id: Mapped[str] = mapped_column(String(64), unique=True)
    tenant: Mapped[str] = mapped_column(String(64), index=True)
    created: Mapped[datetime] = mapped_column(default=now)


Record = TypeVar("Record", bound=Owned)


def visible(table: type[Record], principal: Principal) -> Select[Record]:
    """Where every query for a request starts: a tenant's own records, or all for the administrator."""
    return select(table) if principal.is_admin else select(table).where(table.tenant == principal.tenant)


class KeyRow(Owned):
    __tablename__ = "api_keys"

    digest: Mapped[str] = mapped_column(String(64), unique=True)
    revoked: Mapped[datetime | None]


class JobRow(Owned):
    __tablename__ = "init_jobs"
    __table_args__ = (UniqueConstraint("tenant", "idempotency_key"),)

    idempotency_key: Mapped[str | None] = mapped_column(String(256))
    submitted: Mapped[dict[str, Any]]
    """The request as it came, to recognize a repeat."""
    request: Mapped[dict[str, Any]]
    """The request with its locations checked and absolute."""
    ranks: Mapped[int]
    status: Mapped[JobStatus] = mapped_column(String(16), index=True, default="queued")
    cancel_requested: Mapped[bool] = mapped_column(default=False)
    attempts: Mapped[int] = mapped_column(default=0)
    cluster: Mapped[str | None]
    """The Ray cluster of the latest attempt."""
    progress: Mapped[dict[str, Any] | None]
    error: Mapped[dict[str, Any] | None]
    files: Mapped[dict[str, Any] | None]
    """The published files' sizes, by path."""
    log: Mapped[str] = mapped_column(default="", deferred=True)
    """That of the attempts that have ended."""
    started: Mapped[datetime | None]
    finished: Mapped[datetime | None]
