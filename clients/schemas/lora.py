"""The shape of an adapter: the same for an init job and for a tenant."""

import math
from typing import Annotated

from pydantic import Field, StringConstraints

from pissa_serve.clients.schemas.base import Schema, at_most

LoraRank = Annotated[int, Field(ge=1, le=65536)]
Target = Annotated[str, StringConstraints(min_length=1, max_length=200)]
Layer = Annotated[int, Field(ge=0)]
Targets = Annotated[tuple[Target, ...], Field(min_length=1, max_length=256), at_most(256)]
Layers = Annotated[tuple[Layer, ...], Field(min_length=1, max_length=4096), at_most(4096)]


class LoraOptions(Schema):
    """All of an adapter's shape that has a default."""

    alpha: float | None = Field(None, ge=1e-6, le=1e6, description="Default: the rank.")
    rslora: bool = Field(False, description="Scale by alpha/√rank in place of alpha/rank.")
    targets: Targets | None = Field(
        None,
        description="Projection names, such as q_proj. Default: every projection but routers and the output head.",
    )
    layers: Layers | None = Field(None, description="Layer numbers, from 0. Default: all.")
    expert_rank: LoraRank | None = Field(None, description="Rank of each routed expert's adapter. Default: the rank.")


class LoraSettings(LoraOptions):
    """Which projections get an adapter, at what rank and scale."""

    rank: LoraRank

    @property
    def scale(self) -> float:
        """s in `W + s·B·A`. Experts share it, whatever their rank."""
        alpha = self.rank if self.alpha is None else self.alpha
        return alpha / (math.sqrt(self.rank) if self.rslora else self.rank)
