"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _owned(table: str, number: Any = sa.Integer) -> list[Any]:
    return [
        sa.Column("number", number, nullable=False),
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("number", name=f"pk_{table}"),
        sa.UniqueConstraint("id", name=f"uq_{table}_id"),
        sa.Index(f"ix_{table}_tenant", "tenant"),
    ]


def _shaped() -> list[Any]:
    return [
        sa.Column("pool", sa.String(64), nullable=False),
        sa.Column("name", sa.String(200)),
        sa.Column("settings", sa.JSON),
        sa.Column("init", sa.String(16)),
        sa.Column("dtype", sa.String(16), nullable=False),
        sa.Column("expert_dtype", sa.String(16)),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
    ]


def upgrade() -> None:
    op.create_table(
        "api_keys",
        *_owned("api_keys"),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("revoked", sa.DateTime(timezone=True)),
        sa.UniqueConstraint("digest", name="uq_api_keys_digest"),
    )
    op.create_table(
        "init_jobs",
        *_owned("init_jobs"),
        sa.Column("idempotency_key", sa.String(256)),
        sa.Column("submitted", sa.JSON, nullable=False),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("place", sa.Text, nullable=False),
        sa.Column("ranks", sa.Integer, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("cancel_requested", sa.Boolean, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("due", sa.DateTime(timezone=True)),
        sa.Column("deleted", sa.Boolean, nullable=False),
        sa.Column("cluster", sa.Text),
        sa.Column("progress", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("files", sa.JSON),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("log", sa.Text, nullable=False),
        sa.Column("started", sa.DateTime(timezone=True)),
        sa.Column("finished", sa.DateTime(timezone=True)),
        sa.UniqueConstraint("tenant", "idempotency_key", name="uq_init_jobs_tenant"),
        sa.Index("ix_init_jobs_status", "status"),
        sa.Index("ix_init_jobs_due", "due"),
    )
    op.create_table(
        "pools",
        *_owned("pools"),
        sa.Column("name", sa.String(2048), nullable=False),
        sa.Column("alias", sa.Text, nullable=False),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("facts", sa.JSON, nullable=False),
        sa.Column("configured", sa.Boolean, nullable=False),
        sa.Column("wanted", sa.Boolean, nullable=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.UniqueConstraint("name", name="uq_pools_name"),
    )
    op.create_table(
        "adapters",
        *_owned("adapters"),
        *_shaped(),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("seed", sa.BigInteger, nullable=False),
        sa.Column("fingerprint", sa.String(64)),
        sa.Column("last_seq", sa.BigInteger, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("snapshot", sa.Text),
        sa.Column("snapshot_seq", sa.BigInteger, nullable=False),
        sa.Column("used", sa.DateTime(timezone=True), nullable=False),
        sa.UniqueConstraint("tenant", "name", name="uq_adapters_tenant"),
        sa.Index("ix_adapters_status", "status"),
    )
    op.create_table(
        "checkpoints",
        *_owned("checkpoints"),
        *_shaped(),
        sa.Column("adapter", sa.String(64), nullable=False),
        sa.Column("format", sa.String(16), nullable=False),
        sa.Column("optimizer", sa.Boolean, nullable=False),
        sa.Column("location", sa.Text, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("expires", sa.DateTime(timezone=True)),
        sa.Column("renewed", sa.Boolean, nullable=False),
        sa.Index("ix_checkpoints_adapter", "adapter"),
        sa.Index("ix_checkpoints_expires", "expires"),
    )
    op.create_table(
        "requests",
        *_owned("requests", sa.BigInteger().with_variant(sa.Integer, "sqlite")),
        sa.Column("pool", sa.String(64), nullable=False),
        sa.Column("adapter", sa.String(64)),
        sa.Column("seq", sa.BigInteger),
        sa.Column("key", sa.String(256)),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("crashes", sa.Integer, nullable=False),
        sa.Column("replay", sa.Boolean, nullable=False),
        sa.Column("finished", sa.DateTime(timezone=True)),
        sa.Column("note", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("result", sa.LargeBinary),
        sa.Column("payload", sa.LargeBinary),
        sa.UniqueConstraint("adapter", "seq", name="uq_requests_adapter"),
        sa.UniqueConstraint("tenant", "key", name="uq_requests_tenant"),
        sa.Index("ix_requests_queue", "status", "tenant", "tokens"),
        sa.Index("ix_requests_finished", "finished"),
    )
    op.create_table(
        "points",
        sa.Column("adapter", sa.String(64), nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("loss", sa.Double),
        sa.Column("weight", sa.Double),
        sa.Column("step", sa.BigInteger),
        sa.Column("grad_norm", sa.Double),
        sa.PrimaryKeyConstraint("adapter", "seq", name="pk_points"),
    )
    op.create_table(
        "usage",
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("pool", sa.String(64), nullable=False),
        sa.Column("day", sa.String(10), nullable=False),
        sa.Column("trained_tokens", sa.BigInteger, nullable=False),
        sa.Column("forward_tokens", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("sampled_tokens", sa.BigInteger, nullable=False),
        sa.Column("jobs", sa.BigInteger, nullable=False),
        sa.Column("job_seconds", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "pool", "day", name="pk_usage"),
    )
    op.create_table(
        "tinker_sessions",
        *_owned("tinker_sessions"),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("display_name", sa.Text),
        sa.Column("heard", sa.DateTime(timezone=True), nullable=False),
        sa.Column("live", sa.Boolean, nullable=False),
        sa.Column("finished", sa.Boolean, nullable=False),
        sa.Index("ix_tinker_sessions_heard", "heard"),
        sa.Index("ix_tinker_sessions_live", "live"),
    )
    op.create_table(
        "tinker_samplers",
        *_owned("tinker_samplers"),
        sa.Column("session", sa.String(64), nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("checkpoint", sa.String(64)),
        sa.Column("path", sa.Text),
        sa.Index("ix_tinker_samplers_session", "session"),
    )
    op.create_table(
        "tinker_links",
        *_owned("tinker_links"),
        sa.Column("checkpoint", sa.String(64), nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("expires", sa.DateTime(timezone=True), nullable=False),
        sa.Index("ix_tinker_links_expires", "expires"),
    )
