"""API keys and init jobs."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _owned(table: str) -> list[Any]:
    return [
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("number", name=f"pk_{table}"),
        sa.UniqueConstraint("id", name=f"uq_{table}_id"),
        sa.Index(f"ix_{table}_tenant", "tenant"),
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
        sa.Column("ranks", sa.Integer, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("cancel_requested", sa.Boolean, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("cluster", sa.Text),
        sa.Column("progress", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("files", sa.JSON),
        sa.Column("log", sa.Text, nullable=False),
        sa.Column("started", sa.DateTime(timezone=True)),
        sa.Column("finished", sa.DateTime(timezone=True)),
        sa.UniqueConstraint("tenant", "idempotency_key", name="uq_init_jobs_tenant"),
        sa.Index("ix_init_jobs_status", "status"),
    )
