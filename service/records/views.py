"""Records as clients see them."""

from collections.abc import Sequence
from typing import Any

from pissa_serve.clients.schemas.adapters import AdapterInfo
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo
from pissa_serve.clients.schemas.futures import Receipt
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.pools import Budgets, Pause, PoolInfo, PoolState, Tier
from pissa_serve.service.base.places import located
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.projections import left_out_under
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, Owned, PoolRow


def adapter_info(row: AdapterRow, pool: PoolRow, tier: Tier | None = None) -> AdapterInfo:
    left_out = left_out_under(pool, LoraSettings.model_validate(row.settings)) if row.settings else ()
    columns = _columns(row, AdapterInfo) | {"metadata": row.labels, "next_seq": row.last_seq + 1}
    return AdapterInfo(**columns, model=pool.name, tier=tier, left_out=left_out)


def checkpoint_info(settings: Settings, row: CheckpointRow, model: str) -> CheckpointInfo:
    columns = _columns(row, CheckpointInfo) | {"location": located(settings, row.location)}
    return CheckpointInfo(**columns, model=model, metadata=row.labels)


def pool_info(row: PoolRow, state: PoolState, paused: Sequence[Pause] = ()) -> PoolInfo:
    chosen = {name: value for name, value in state.budgets or Budgets() if row.settings[name] is None}
    recorded = _columns(row, PoolInfo) | {"settings": row.settings | chosen}
    return PoolInfo(**recorded, **row.facts, **dict(state), paused=tuple(paused))


def receipt(request: FutureState) -> Receipt:
    return Receipt.model_validate(request, from_attributes=True)


def _columns(row: Owned, answer: type[Answer]) -> dict[str, Any]:
    return {name: getattr(row, name) for name in answer.model_fields if name in row.__table__.columns}
