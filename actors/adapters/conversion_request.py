"""What `pissa convert` is asked to do. No torch."""

from typing import Self

from pydantic import Field, model_validator

from pissa_serve.clients.schemas.base import DType, Location, Schema
from pissa_serve.clients.schemas.checkpoints import Engine
from pissa_serve.clients.schemas.init import ExpertFormat


class ConvertRequest(Schema):
    """The start is an artifact's, an initial adapter's, what a residual lacks, or else the model's top components."""

    adapter: Location
    output: Location
    artifact: Location | None = None
    initial: Location | None = None
    residual: Location | None = None
    model: Location | None = Field(None, description="The original. Default: the one that the artifact names.")
    revision: str | None = Field(None, min_length=1, max_length=200)
    merged: bool = False
    dtype: DType | None = None
    expert_format: ExpertFormat | None = None
    engine: Engine = "peft"
    verify: bool = True

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        starts = [name for name in ("artifact", "initial", "residual") if getattr(self, name)]
        if len(starts) > 1:
            raise ValueError(f"give --{starts[0]} or --{starts[1]}, not both")
        if not (self.artifact or self.model):
            raise ValueError("give --artifact, or for a start that PEFT made, the original model as --model")
        if self.revision and not self.model:
            raise ValueError("--revision needs --model")
        if self.merged and (self.expert_format or self.engine != "peft"):
            raise ValueError("--expert-format and --engine are for a LoRA, not for a merged model")
        if self.expert_format and self.engine != "peft":
            raise ValueError(f"--expert-format does not apply to {self.engine}, which decides that itself")
        return self
