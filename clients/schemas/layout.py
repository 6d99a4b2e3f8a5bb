"""How a model is spread over ranks."""

from typing import Annotated

from pydantic import Field

from pissa_serve.clients.schemas.base import Schema

MAX_RANKS = 4096
Degree = Annotated[int, Field(ge=1, le=MAX_RANKS)]


class LayoutOptions(Schema):
    """A layout as a user asks for it."""

    tp: Degree = Field(1, description="Tensor-parallel size.")
    pp: Degree = Field(1, description="Pipeline-parallel size.")
    ep: Degree = Field(1, description="Expert-parallel size.")
    etp: Degree | None = Field(None, description="Tensor-parallel size within an expert. Default: tp.")
    ranks: Degree | None = Field(None, description="Number of ranks. Default: chosen from the model and the cluster.")


class Layout(Schema):
    """A layout with nothing left open."""

    tp: Degree = 1
    pp: Degree = 1
    ep: Degree = 1
    etp: Degree = 1
    ranks: Degree = 1

    @property
    def dp(self) -> int:
        """How many copies of the dense weights there are."""
        return self.ranks // (self.tp * self.pp)

    def __str__(self) -> str:
        experts = f" EP={self.ep} ETP={self.etp}" if self.ep > 1 or self.etp != self.tp else ""
        return f"TP={self.tp} PP={self.pp}{experts} on {self.ranks} rank{'s' * (self.ranks > 1)}"
