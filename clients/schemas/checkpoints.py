"""What tenants save of their adapters."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.base import ADDED, Answer, DType, GrownSchema, Metadata, Name
from pissa_serve.clients.schemas.init import ExpertFormat
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import FileRecord
from pissa_serve.clients.schemas.pools import Seconds

Format = Literal["training", "sampler", "peft", "merged"]
"""A checkpoint to resume from, one to sample from, a PEFT LoRA for the original model, or a whole merged model."""
EXPORTS: tuple[Format, ...] = ("peft", "merged")
Engine = Literal["peft", "vllm", "sglang", "llama.cpp", "tinker-cookbook"]
"""What is to load an exported LoRA."""

_APPLIES_TO = {"optimizer": ("training",), "dtype": EXPORTS, "expert_format": ("peft",)}


class SaveRequest(GrownSchema):
    format: Format = "training"
    name: Name | None = Field(None, description="Unique among the adapter's checkpoints of this format.")
    overwrite: bool = Field(False, description="Replace the one of that name, once the new one is whole.")
    optimizer: bool | None = Field(None, description="Include Adam's state and a pending gradient. Default: true.")
    dtype: DType | None = Field(None, description="An export's. Default: float32 for peft, the base's for merged.")
    expert_format: ExpertFormat | None = None
    ttl_seconds: Seconds | None = Field(None, description="Delete it after so long. Default: keep it.")
    metadata: Metadata = Field(default_factory=dict)
    engine: Annotated[Engine, ADDED] = Field("peft", description="For the format peft: what is to load the adapter.")

    @property
    def with_optimizer(self) -> bool:
        return self.format == "training" and self.optimizer is not False

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for option, formats in _APPLIES_TO.items():
            if getattr(self, option) and self.format not in formats:
                raise ValueError(f"{option} does not apply to the format {self.format}")
        if self.engine != "peft" and self.format != "peft":
            raise ValueError(f"engine is for an exported LoRA, and does not apply to the format {self.format}")
        if self.engine != "peft" and self.expert_format:
            raise ValueError(f"expert_format does not apply to the engine {self.engine}, which decides that itself")
        return self


class CheckpointInfo(Answer):
    id: str
    name: str | None
    tenant: str
    model: str
    adapter: str = Field(description="The id of the adapter that it was saved from, which it outlives.")
    format: Format
    settings: LoraSettings
    init: Init
    step: int
    optimizer: bool
    location: str
    size: int
    files: dict[str, FileRecord]
    metadata: dict[str, str]
    created: datetime
    expires: datetime | None
