"""Shares, tenants' own limits and uploads. Several checkpoints may now have the same files."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_index("ix_checkpoints_location", "checkpoints", ["location"])
    op.create_table(
        "tenants",
        sa.Column("name", sa.String(64), nullable=False),
        sa.Column("limits", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_tenants"),
    )
    _create_owned(
        "shares",
        sa.Column("record", sa.String(64), nullable=False),
        sa.Column("reader", sa.String(64), nullable=False),
        sa.UniqueConstraint("record", "reader", name="uq_shares_record"),
    )
    _create_owned(
        "uploads",
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("location", sa.Text, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("piece_bytes", sa.Integer, nullable=False),
        sa.Column("complete", sa.Boolean, nullable=False),
        sa.Column("expires", sa.DateTime(timezone=True), nullable=False),
    )


def _create_owned(table: str, *items: sa.schema.SchemaItem) -> None:
    op.create_table(
        table,
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("number", name=f"pk_{table}"),
        sa.UniqueConstraint("id", name=f"uq_{table}_id"),
        *items,
    )
    op.create_index(f"ix_{table}_tenant", table, ["tenant"])
