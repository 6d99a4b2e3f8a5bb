"""The tables. A change here needs a migration in `migrations/versions`."""

import secrets
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, TypeVar

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    DateTime,
    Dialect,
    Double,
    Index,
    Integer,
    MetaData,
    Select,
    String,
    Text,
    TypeDecorator,
    UniqueConstraint,
    or_,
    select,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from pissa_serve.clients.schemas.adapters import AdapterStatus, Init
from pissa_serve.clients.schemas.checkpoints import Format
from pissa_serve.clients.schemas.futures import FutureStatus, Kind
from pissa_serve.clients.schemas.jobs import JobStatus
from pissa_serve.clients.schemas.training import AdapterDType
from pissa_serve.service.base.principal import Principal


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
    """The request with its locations checked. Like all paths here, they are as `base/places.py` records them."""
    place: Mapped[str]
    """The output, free of links, by which jobs with one destination are found."""
    ranks: Mapped[int]
    status: Mapped[JobStatus] = mapped_column(String(16), index=True, default="queued")
    cancel_requested: Mapped[bool] = mapped_column(default=False)
    attempts: Mapped[int] = mapped_column(default=0)
    failures: Mapped[int] = mapped_column(default=0)
    """The attempts that count towards the limit."""
    due: Mapped[datetime | None] = mapped_column(index=True)
    """When it may be tried again or, once it has ended, cleared up after. Until then its place is left alone."""
    deleted: Mapped[bool] = mapped_column(default=False)
    """Users no longer see it. The record goes with its files."""
    cluster: Mapped[str | None]
    """The Ray cluster of the latest attempt."""
    progress: Mapped[dict[str, Any] | None]
    error: Mapped[dict[str, Any] | None]
    files: Mapped[dict[str, Any] | None]
    """The published files' sizes, by path."""
    size: Mapped[int] = mapped_column(BigInteger, default=0)
    """The bytes that count towards the tenant's quota."""
    log: Mapped[str] = mapped_column(default="", deferred=True)
    """That of the attempts that have ended."""
    started: Mapped[datetime | None]
    finished: Mapped[datetime | None]


class PoolRow(Owned):
    __tablename__ = "pools"

    name: Mapped[str] = mapped_column(String(2048), unique=True)
    alias: Mapped[str]
    """The model as the operator wrote it."""
    settings: Mapped[dict[str, Any]]
    """A PoolRequest with nothing left open."""
    facts: Mapped[dict[str, Any]]
    """A BaseFacts, and the model's `projections` and `routing`."""
    configured: Mapped[bool]
    """Whether the server's settings started it, rather than the route."""
    wanted: Mapped[bool]
    generation: Mapped[int]
    """Counts the starts, so that a coordinator notices that its settings are out of date."""
    started: Mapped[datetime | None]
    """The last start of the pool or the server. Earlier requests were accepted on other terms."""


class Shaped(Owned):
    """What an adapter and its checkpoints have in common."""

    __abstract__ = True

    pool: Mapped[str] = mapped_column(String(64))
    name: Mapped[str | None] = mapped_column(String(200))
    settings: Mapped[dict[str, Any] | None]
    """LoraSettings. An adapter that starts from a checkpoint learns them when that is read."""
    init: Mapped[Init | None] = mapped_column(String(16))
    dtype: Mapped[AdapterDType] = mapped_column(String(16))
    expert_dtype: Mapped[AdapterDType | None] = mapped_column(String(16))
    labels: Mapped[dict[str, Any]]
    """The user's metadata."""
    step: Mapped[int] = mapped_column(BigInteger, default=0)
    size: Mapped[int] = mapped_column(BigInteger, default=0)
    """Bytes in the store."""


class AdapterRow(Shaped):
    """Its state is its snapshot, or without one its seed, and then the requests after `snapshot_seq`."""

    __tablename__ = "adapters"
    __table_args__ = (UniqueConstraint("tenant", "name"),)

    status: Mapped[AdapterStatus] = mapped_column(String(16), index=True, default="creating")
    seed: Mapped[int] = mapped_column(BigInteger)
    fingerprint: Mapped[str | None] = mapped_column(String(64))
    """That of the base that it was created on."""
    last_seq: Mapped[int] = mapped_column(BigInteger, default=-1)
    """The highest sequence number accepted. Creation has the number 0."""
    position: Mapped[int] = mapped_column(BigInteger, default=-1)
    """The highest one whose turn has passed."""
    snapshot: Mapped[str | None]
    snapshot_seq: Mapped[int] = mapped_column(BigInteger, default=0)
    """-1 once a deleted adapter's files have been removed."""
    used: Mapped[datetime] = mapped_column(default=now)
    pending_passes: Mapped[int] = mapped_column(BigInteger, default=0)
    """How many passes its pending gradient holds."""
    missing_pass: Mapped[bool] = mapped_column(default=False)
    """Whether one that was sent since its last step has failed."""


class CheckpointRow(Shaped):
    __tablename__ = "checkpoints"

    adapter: Mapped[str] = mapped_column(String(64), index=True)
    format: Mapped[Format] = mapped_column(String(16))
    optimizer: Mapped[bool]
    location: Mapped[str] = mapped_column(index=True)
    """A copy has that of its original."""
    files: Mapped[dict[str, Any]]
    expires: Mapped[datetime | None] = mapped_column(index=True)
    """Once this has passed, it is gone for users and its files are removed. Deleting it sets this."""
    renewed: Mapped[bool]
    """Whether each use puts its expiry off."""

    @classmethod
    def kept(cls) -> ColumnElement[bool]:
        return or_(cls.expires.is_(None), cls.expires > now())


RequestStatus = FutureStatus | Literal["cancelled"]
"""A cancelled request has its error, and clients see it as failed. It becomes so once its pool has passed its turn."""


class RequestRow(Owned):
    """The log: a request is here before it is acknowledged."""

    __tablename__ = "requests"
    __table_args__ = (
        UniqueConstraint("adapter", "seq"),
        UniqueConstraint("tenant", "key"),
        Index("ix_requests_queue", "status", "tenant", "tokens"),
    )

    number: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    pool: Mapped[str] = mapped_column(String(64))
    adapter: Mapped[str | None] = mapped_column(String(64))
    seq: Mapped[int | None] = mapped_column(BigInteger)
    key: Mapped[str | None] = mapped_column(String(256))
    digest: Mapped[str] = mapped_column(String(64))
    """Of the request as it came, to recognize a repeat."""
    kind: Mapped[Kind] = mapped_column(String(16))
    tokens: Mapped[int] = mapped_column(BigInteger, default=0)
    status: Mapped[RequestStatus] = mapped_column(String(16), default="queued")
    crashes: Mapped[int] = mapped_column(default=0)
    """How often the ranks were lost while it ran alone."""
    shared_crashes: Mapped[int] = mapped_column(default=0)
    """How often they were lost while it ran with others."""
    replay: Mapped[bool] = mapped_column(default=False)
    """Whether it changed the adapter, and no snapshot holds that change yet."""
    finished: Mapped[datetime | None] = mapped_column(index=True)
    holds: Mapped[str | None]
    """The stored weights that it reads. They stay while it is queued."""
    note: Mapped[dict[str, Any] | None]
    """For the protocol that accepted it."""
    error: Mapped[dict[str, Any] | None]
    result: Mapped[bytes | None]
    """MessagePack, like the payload."""
    payload: Mapped[bytes | None] = mapped_column(deferred=True)
    """Kept while it is queued or may be replayed."""


class PartRow(Base):
    """Some sequences of a batch that is too large for one body, until the request that names them is accepted."""

    __tablename__ = "parts"

    tenant: Mapped[str] = mapped_column(String(64), primary_key=True)
    batch: Mapped[str] = mapped_column(String(64), primary_key=True)
    """The name that the client chose for the whole."""
    number: Mapped[int] = mapped_column(primary_key=True)
    created: Mapped[datetime] = mapped_column(default=now, index=True)
    tokens: Mapped[int] = mapped_column(BigInteger)
    columns: Mapped[bytes] = mapped_column(deferred=True)


class PauseRow(Base):
    """Until its time is up, a pool runs nothing for the tenant."""

    __tablename__ = "pauses"

    pool: Mapped[str] = mapped_column(String(64), primary_key=True)
    tenant: Mapped[str] = mapped_column(String(64), primary_key=True)
    reason: Mapped[str]
    until: Mapped[datetime]


class PointRow(Base):
    """What one request adds to its adapter's history."""

    __tablename__ = "points"

    adapter: Mapped[str] = mapped_column(String(64), primary_key=True)
    seq: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    loss: Mapped[float | None] = mapped_column(Double)
    weight: Mapped[float | None] = mapped_column(Double)
    step: Mapped[int | None] = mapped_column(BigInteger)
    grad_norm: Mapped[float | None] = mapped_column(Double)


class UsageRow(Base):
    """Each pool has rows of its own, so that their coordinators never wait for each other."""

    __tablename__ = "usage"

    tenant: Mapped[str] = mapped_column(String(64), primary_key=True)
    pool: Mapped[str] = mapped_column(String(64), primary_key=True)
    """Empty for init jobs."""
    day: Mapped[str] = mapped_column(String(10), primary_key=True)
    trained_tokens: Mapped[int] = mapped_column(BigInteger)
    forward_tokens: Mapped[int] = mapped_column(BigInteger)
    prompt_tokens: Mapped[int] = mapped_column(BigInteger)
    sampled_tokens: Mapped[int] = mapped_column(BigInteger)
    jobs: Mapped[int] = mapped_column(BigInteger)
    job_seconds: Mapped[float] = mapped_column(Double)


class ResultSizeRow(Base):
    __tablename__ = "result_sizes"

    tenant: Mapped[str] = mapped_column(String(64), primary_key=True)
    pool: Mapped[str] = mapped_column(String(64), primary_key=True)
    size: Mapped[int] = mapped_column(BigInteger)


class StoreRow(Base):
    """The one row that ties the database to its store, whose `owner.json` has the same owner and token."""

    __tablename__ = "store"

    owner: Mapped[str] = mapped_column(String(64), primary_key=True)
    location: Mapped[str]
    """Where the store was at the last start."""
    token: Mapped[str | None] = mapped_column(String(64))
    next_token: Mapped[str] = mapped_column(String(64))
    """The one that is about to be written to the store."""


class HoldRow(Base):
    """While a backup runs, nothing at or below this path is removed."""

    __tablename__ = "holds"

    id: Mapped[str] = mapped_column(String(64), primary_key=True)
    path: Mapped[str]
    until: Mapped[datetime]


class ProbeRow(Base):
    """Written and deleted again, to see whether the database has room."""

    __tablename__ = "probes"

    id: Mapped[str] = mapped_column(String(64), primary_key=True)
    filler: Mapped[bytes]
