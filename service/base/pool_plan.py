"""Checks a pool's settings against its model. No Ray, and no torch for a Megatron family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.projection import HEAD
from pissa_serve.actors.formats.residuals import refuse_residual
from pissa_serve.actors.formats.source import ModelSource, resolve_source
from pissa_serve.actors.models.architecture import Architecture, Shapes
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.models.layouts import resolve_layout
from pissa_serve.actors.models.transformers.outline import WholeModel, read_whole_model
from pissa_serve.actors.training.orders import TrainerSettings
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.clients.schemas.pools import BaseFacts, PoolRequest

DEFAULT_SEQUENCE_TOKENS = 2**15

ReadWhole = Callable[[Mapping[str, Any], Shapes], WholeModel]


@dataclass(frozen=True)
class PoolPlan:
    alias: str
    settings: PoolRequest
    """With nothing left open but the budgets that the ranks choose."""
    facts: BaseFacts
    source: ModelSource
    architecture: Architecture | WholeModel


def plan_pool(request: PoolRequest, read_whole: ReadWhole = read_whole_model) -> PoolPlan:
    """Unless told otherwise a pool takes the fewest ranks that its layout allows, leaving the rest to init jobs.

    A process that must stay free of torch gives a `read_whole` that works in another.
    """
    source = resolve_source(request.model, request.revision)
    refuse_residual(source)
    sharded = read_architecture(source.config, source.shapes)
    architecture = sharded or read_whole(source.config, source.shapes)
    context = source.config.get("max_position_embeddings")
    if isinstance(architecture, WholeModel):
        architecture.check(request)
        context = architecture.context
    layout = resolve_layout(request, sharded, 1)
    longest = context if isinstance(context, int) and 0 < context < DEFAULT_SEQUENCE_TOKENS else DEFAULT_SEQUENCE_TOKENS
    filled = {
        "model": source.name,
        "revision": source.revision,
        "name": request.name or source.name,
        "dtype": request.dtype or source.dtype,
        "max_sequence_tokens": request.max_sequence_tokens or longest,
    }
    facts = BaseFacts(
        layout=layout,
        model_type=source.model_type,
        vocab_size=architecture.vocab_size,
        targets=tuple(dict.fromkeys(p.target for p in architecture.projections if p.name != HEAD)),
    )
    return PoolPlan(request.model, request.model_copy(update=filled | dict(layout)), facts, source, architecture)


def trainer_settings(settings: PoolRequest, spill: str = "") -> TrainerSettings:
    """From a plan's settings."""
    layout = Layout(**settings.model_dump(include=set(Layout.model_fields)))
    return TrainerSettings(
        layout, spill=spill, **settings.model_dump(include=set(TrainerSettings.__dataclass_fields__))
    )
