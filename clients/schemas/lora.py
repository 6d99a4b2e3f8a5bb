"""The shape of an adapter: the same for an init job and for a tenant."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, SerializerFunctionWrapHandler, StringConstraints, model_serializer

from pissa_serve.clients.schemas.base import Schema, at_most

MAX_TARGETS = 256
LoraRank = Annotated[int, Field(ge=1, le=65536)]
Target = Annotated[str, StringConstraints(min_length=1, max_length=200)]
Layer = Annotated[int, Field(ge=0)]
Targets = Annotated[tuple[Target, ...], Field(min_length=1, max_length=MAX_TARGETS), at_most(MAX_TARGETS)]
Layers = Annotated[tuple[Layer, ...], Field(min_length=1, max_length=4096), at_most(4096)]


class LoraOptions(Schema):
    """All of an adapter's shape that has a default."""

    alpha: float | None = Field(None, ge=1e-6, le=1e6, description="Default: the rank.")
    rslora: bool = Field(False, description="Scale by alpha/√rank in place of alpha/rank.")
    targets: Targets | None = Field(
        None,
        description="Projection names, such as q_proj. Default: all but routers, the output head, and those that are "
        "narrower than the rank.",
    )
    layers: Layers | None = Field(None, description="Layer numbers, from 0. Default: all.")
    expert_rank: LoraRank | None = Field(None, description="Rank of each routed expert's adapter. Default: the rank.")


class Exclusions(Schema):
    """Part of a request only. What is stored lists the targets that remain."""

    exclude_targets: Targets | None = Field(
        None, description="Projections to leave out, such as k_proj, or whole modules, such as experts."
    )

    @model_serializer(mode="wrap")
    def _readable_by_older_releases(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """They refuse settings that they do not know. Without a return type, the schema stays that of the fields."""
        return {name: value for name, value in serialize(self).items() if (name, value) != ("exclude_targets", None)}


class LoraSettings(LoraOptions):
    """Which projections get an adapter, at what rank and scale."""

    rank: LoraRank

    @property
    def scale(self) -> float:
        """s in `W + s·B·A`. Experts share it, whatever their rank."""
        alpha = self.rank if self.alpha is None else self.alpha
        return alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


def left_out_notice(left_out: Sequence[str], rank: int) -> str:
    return f"Left out, being narrower than the rank of {rank}: {', '.join(left_out)}."
