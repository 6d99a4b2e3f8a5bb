"""The shape of an adapter: the same for an init job and for a tenant."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from pissa_serve.clients.schemas.base import ADDED, GrownSchema, at_most

MAX_TARGETS = 256
LoraRank = Annotated[int, Field(ge=1, le=65536)]
Target = Annotated[str, StringConstraints(min_length=1, max_length=200)]
Layer = Annotated[int, Field(ge=0)]
Targets = Annotated[tuple[Target, ...], Field(min_length=1, max_length=MAX_TARGETS), at_most(MAX_TARGETS)]
Layers = Annotated[tuple[Layer, ...], Field(min_length=1, max_length=4096), at_most(4096)]
ExpertSharing = Literal["none", "outer"]


class LoraOptions(GrownSchema):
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
    expert_sharing: Annotated[ExpertSharing, ADDED] = Field(
        "none", description="outer: a layer's routed experts share one A for gate and up, and one B for down."
    )


class Exclusions(GrownSchema):
    """Part of a request only. What is stored lists the targets that remain."""

    exclude_targets: Annotated[Targets | None, ADDED] = Field(
        None, description="Projections to leave out, such as k_proj, or whole modules, such as experts."
    )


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
