"""Adapters and checkpoints as Tinker's clients see them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pissa_serve.service.base.principal import Principal
from pissa_serve.service.http.context import Services
from pissa_serve.service.http.tinker import names
from pissa_serve.service.records.shares import public_among
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, Shaped
from pissa_serve.service.records.tinker_tables import OWN_LABELS, RUN_LABEL

_TYPES = {"training": "training", "sampler": "sampler", "peft": "external"}


def checkpoint_views(server: Services, rows: Sequence[CheckpointRow]) -> list[dict[str, Any]]:
    models = _models(server)
    with server.database.transaction() as session:
        public = public_among(session, [row.id for row in rows])
    return [_checkpoint(row, models) | {"public": row.id in public} for row in rows]


def run_views(server: Services, principal: Principal, rows: Sequence[AdapterRow]) -> list[dict[str, Any]]:
    models = _models(server)
    query = names.checkpoints(principal).where(CheckpointRow.adapter.in_([row.id for row in rows]))
    with server.database.transaction() as session:
        latest = {(each.adapter, each.format): each for each in session.scalars(query.order_by(CheckpointRow.number))}
    views = dict(zip(latest, checkpoint_views(server, list(latest.values())), strict=True))
    return [
        {
            **shape_view(row, models[row.pool]),
            "training_run_id": row.name,
            "model_owner": row.tenant,
            "last_request_time": row.used,
            "last_checkpoint": views.get((row.id, "training")),
            "last_sampler_checkpoint": views.get((row.id, "sampler")),
            "user_metadata": row.labels,
        }
        for row in rows
    ]


def shape_view(row: Shaped, pool_name: str) -> dict[str, Any]:
    rank = row.settings["rank"] if row.settings else None
    return {"base_model": names.model_name(pool_name, row.init), "is_lora": True, "lora_rank": rank}


def _checkpoint(row: CheckpointRow, models: Mapping[str, str]) -> dict[str, Any]:
    return {
        "checkpoint_id": f"{names.FOLDERS[row.format]}/{row.name}",
        "checkpoint_type": _TYPES[row.format],
        "tinker_path": names.tinker_path(row.labels[RUN_LABEL], row.format, row.name),
        "base_model": names.model_name(models[row.pool], row.init),
        "time": row.created,
        "expires_at": row.expires,
        "size_bytes": row.size,
        "user_metadata": {key: text for key, text in row.labels.items() if not key.startswith(OWN_LABELS)},
    }


def _models(server: Services) -> dict[str, str]:
    return {pool.id: pool.name for pool in server.pools.records.all()}
