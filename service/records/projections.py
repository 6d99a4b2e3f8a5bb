"""A pool's projections in its record, so that a request's targets can be settled without reading the model."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pissa_serve.actors.formats.projection import Projection, Stored
from pissa_serve.actors.formats.targets import narrow_targets
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.records.tables import PoolRow

_LAYER, _EXPERT = "<layer>", "<expert>"


def pack_projections(projections: Sequence[Projection]) -> list[dict[str, Any]]:
    """One entry for all that differ only in their layer and expert."""
    groups: dict[tuple[str, int, int], list[Projection]] = defaultdict(list)
    for p in projections:
        path = p.name.replace(f".{p.layer}.", f".{_LAYER}.", 1)
        if p.expert is not None:
            path = f"{path.rsplit('.', 2)[0]}.{_EXPERT}.{p.target}"
        groups[path, p.out_features, p.in_features].append(p)
    return [
        {
            "path": path,
            "shape": shape,
            "layers": list(dict.fromkeys(p.layer for p in members)),
            "experts": len({p.expert for p in members} - {None}),
        }
        for (path, *shape), members in groups.items()
    ]


def pool_projections(pool: PoolRow, *, one_expert: bool = False) -> list[Projection]:
    """Their names and shapes; not their tensors. With `one_expert`, the first of each block stands for all."""
    if "projections" not in pool.facts:  # it has run since an earlier release recorded it
        return list(_from_model(PoolRequest.model_validate(pool.settings)))
    found = []
    for group in pool.facts["projections"]:
        experts = range(1 if one_expert else group["experts"]) if group["experts"] else [None]
        rows, columns = group["shape"]
        for layer in group["layers"]:
            for expert in experts:
                name = group["path"].replace(_LAYER, str(layer)).replace(_EXPERT, str(expert))
                found.append(Projection(name, rows, columns, Stored(name), layer, expert))
    return found


def left_out_under(pool: PoolRow, settings: LoraSettings) -> tuple[str, ...]:
    """The projections that are narrower than an adapter's rank."""
    narrowest = min((min(group["shape"]) for group in pool.facts.get("projections", ())), default=math.inf)
    if settings.rank <= narrowest:  # the usual case, which spares each adapter in a list the rest
        return ()
    return narrow_targets(pool_projections(pool, one_expert=True), settings)


@functools.lru_cache(16)
def _from_model(settings: PoolRequest) -> tuple[Projection, ...]:
    return plan_pool(settings).architecture.projections
