"""Batches as columns, MessagePack in the log, and what strict steps, blame and pauses record.

It imports no schema and spells out the first version's defaults, so it gives the same bytes in every later release.
"""

import json
import math
from array import array
from collections.abc import Callable
from itertools import accumulate, chain
from typing import Any

import msgpack
import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Fields = dict[str, Any]
PAGE_ROWS = 1000
PASSES = ("forward", "forward_backward")
LOSSES: dict[str, Fields] = {
    "ppo": {"clip_low": 0.8, "clip_high": 1.2},
    "cispo": {"clip_low": 0.0, "clip_high": 4.0},
    "dro": {"beta": 0.05},
}
LOSS = {"name": "cross_entropy", "clip_low": None, "clip_high": None, "beta": None}
STEP = {
    "learning_rate": None,
    "beta1": 0.9,
    "beta2": 0.95,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "grad_clip_norm": 0.0,
    "strict": False,
}
SOURCE = {"location": None, "peft": False, "optimizer": None}
SAVE: Fields = {
    "format": "training",
    "name": None,
    "overwrite": False,
    "optimizer": None,
    "dtype": None,
    "expert_format": None,
    "ttl_seconds": None,
    "metadata": {},
}
SAMPLE: Fields = {
    "prompt": None,
    "num_samples": 1,
    "max_tokens": None,
    "temperature": 1.0,
    "top_k": None,
    "top_p": 1.0,
    "seed": None,
    "stop": [],
    "ignore_eos": False,
    "prompt_logprobs": False,
}
DEFAULTS: dict[str, Fields] = {"create": SOURCE, "load": SOURCE, "optim_step": STEP, "save": SAVE}

requests = sa.table(
    "requests",
    sa.column("number", sa.BigInteger),
    sa.column("kind", sa.String),
    sa.column("digest", sa.String),
    sa.column("payload", sa.LargeBinary),
    sa.column("result", sa.LargeBinary),
)


def upgrade() -> None:
    _change_tables()
    # The first version counted a crash against everything that ran, so none of them shows a request's own fault.
    op.execute("UPDATE requests SET shared_crashes = crashes, crashes = 0 WHERE crashes > 0")
    op.execute(
        "UPDATE adapters SET pending_passes = (SELECT count(*) FROM points WHERE adapter = adapters.id AND seq > "
        "(SELECT coalesce(max(seq), -1) FROM points WHERE adapter = adapters.id AND loss IS NULL))"
    )
    # A pass's digest was that of its JSON, which is no longer made. An empty one matches any repeat.
    op.execute(requests.update().where(requests.c.kind.in_(PASSES)).values(digest=""))
    _convert("payload", _payload)
    _convert("result", _result)


def _change_tables() -> None:
    op.add_column("adapters", sa.Column("pending_passes", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("adapters", sa.Column("missing_pass", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("requests", sa.Column("shared_crashes", sa.Integer, nullable=False, server_default="0"))
    op.create_table(
        "parts",
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("batch", sa.String(64), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("columns", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "batch", "number", name="pk_parts"),
        sa.Index("ix_parts_created", "created"),
    )
    op.create_table(
        "pauses",
        sa.Column("pool", sa.String(64), nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("until", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("pool", "tenant", name="pk_pauses"),
    )


def _convert(name: str, converted: Callable[[str, Fields], Fields]) -> None:
    """From JSON to MessagePack. One value is in memory at a time, since each may take tens of megabytes."""
    connection, column, number = op.get_bind(), requests.c[name], requests.c.number
    page = sa.select(number, requests.c.kind).where(column.is_not(None)).order_by(number).limit(PAGE_ROWS)
    read = sa.select(column).where(number == sa.bindparam("row"))
    write = requests.update().where(number == sa.bindparam("row"))
    last = -1
    while rows := connection.execute(page.where(number > last)).all():
        for row in rows:
            fields = json.loads(connection.execute(read, {"row": row.number}).scalar_one())
            connection.execute(write, {"row": row.number, name: msgpack.packb(converted(row.kind, fields))})
        last = rows[-1].number


def _payload(kind: str, old: Fields) -> Fields:
    if kind in PASSES:
        loss = old.get("loss", {})
        stated = {name: value for name, value in loss.items() if value is not None}
        return {
            "columns": _columns(old["data"]),
            "loss": LOSS | LOSSES.get(loss.get("name"), {}) | stated,
            "return_logprobs": True,
            "reference": old.get("reference", False),
            "step": None,
        }
    if kind == "sample":
        return old | {"request": SAMPLE | old["request"]}
    return DEFAULTS.get(kind, {}) | old


def _columns(data: list[Fields]) -> Fields:
    rows = {name: [datum.get(name) for datum in data] for name in ("tokens", "targets", "logprobs", "advantages")}
    weights = [datum.get("weights") or [1.0] * len(datum["tokens"]) for datum in data]
    return {
        "offsets": _offsets(rows["tokens"]),
        "tokens": _column("i", rows["tokens"]),
        "targets": _column("i", rows["targets"]),
        "weights": _column("f", weights) if any(datum.get("weights") for datum in data) else None,
        "logprobs": _column("f", rows["logprobs"]) if all(rows["logprobs"]) else None,
        "advantages": _column("f", rows["advantages"]) if all(rows["advantages"]) else None,
    }


def _result(kind: str, old: Fields) -> Fields:
    if kind not in PASSES:
        return old
    rows = [[_number(value) for value in row] for row in old["logprobs"]]
    return {"loss": _number(old["loss"]), "offsets": _offsets(rows), "logprobs": _column("f", rows)}


def _number(value: float | None) -> float:
    """JSON holds null for what is not finite."""
    return math.nan if value is None else value


def _offsets(rows: list[Any]) -> bytes:
    return array("i", accumulate(map(len, rows), initial=0)).tobytes()


def _column(code: str, rows: list[Any]) -> bytes:
    return array(code, chain.from_iterable(rows)).tobytes()
