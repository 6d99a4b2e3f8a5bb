"""The store's identity, holds on its files, and the size of kept results.

Paths become relative when the database first claims its store, since that takes a look at the store.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("requests", sa.Column("holds", sa.Text))
    op.add_column("pools", sa.Column("started", sa.DateTime(timezone=True)))
    op.create_table(
        "store",
        sa.Column("owner", sa.String(64), nullable=False),
        sa.Column("location", sa.Text, nullable=False),
        sa.Column("token", sa.String(64)),
        sa.Column("next_token", sa.String(64), nullable=False),
        sa.PrimaryKeyConstraint("owner", name="pk_store"),
    )
    op.create_table(
        "holds",
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("until", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_holds"),
    )
    op.create_table(
        "probes",
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("filler", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_probes"),
    )
    op.create_table(
        "result_sizes",
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("pool", sa.String(64), nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "pool", name="pk_result_sizes"),
    )
    op.execute(
        "INSERT INTO result_sizes (tenant, pool, size) SELECT tenant, pool, sum(length(result)) FROM requests "
        "WHERE result IS NOT NULL AND kind IN ('forward', 'forward_backward', 'train_step', 'sample') "
        "GROUP BY tenant, pool"
    )
