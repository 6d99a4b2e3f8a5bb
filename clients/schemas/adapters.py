"""A tenant's adapter in a pool."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from pissa_serve.clients.schemas.base import Answer, Location, Metadata, Name, Schema, Seed
from pissa_serve.clients.schemas.lora import Exclusions, LoraOptions, LoraRank, LoraSettings
from pissa_serve.clients.schemas.pools import Tier
from pissa_serve.clients.schemas.training import AdapterDType

Init = Literal["lora", "pissa", "orthonormal"]
AdapterStatus = Literal["creating", "ready", "deleting", "deleted"]


class Origin(Schema):
    """Stored weights: one of the first three, or a job with a PEFT adapter that was trained on its residual."""

    job: Name | None = Field(None, description="An init job's id, for its step-zero checkpoint.")
    checkpoint: Location | None = Field(None, description="A checkpoint's id, ADAPTER@NAME, folder or s3:// prefix.")
    peft: Location | None = Field(
        None,
        description="A PEFT LoRA's folder or s3:// prefix, or the id of an export or an upload. With a job: an adapter "
        "that was trained on that job's residual.",
    )
    optimizer: bool | None = Field(
        None, description="Take Adam's state, the step count and a pending gradient too. Default: if they were saved."
    )

    @property
    def sources(self) -> list[str]:
        return [name for name in ("job", "checkpoint", "peft") if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.checkpoint and len(self.sources) > 1:
            raise ValueError(f"give {self.sources[0]} or {self.sources[1]}, not both")
        if self.optimizer and (self.peft or not self.sources):
            raise ValueError("optimizer state can come only from a job or a checkpoint, and not with a peft adapter")
        return self


class LoadRequest(Origin):
    @model_validator(mode="after")
    def _check_given(self) -> Self:
        if not self.sources:
            raise ValueError("give a job, a checkpoint or a peft adapter to load")
        return self


class AdapterRequest(Origin, Exclusions, LoraOptions):
    """A fresh adapter needs a rank. Stored weights bring their own shape."""

    model: Location = Field(description="The pool's model.")
    rank: LoraRank | None = None
    init: Init | None = Field(None, description="Default: lora.")
    train_head: bool = Field(False, description="Also target the output head, which always starts as plain LoRA.")
    seed: Seed | None = Field(None, description="Decides LoRA's random A. Default: 0.")
    dtype: AdapterDType = Field("float32", description="For the adapter's products. Its state is always float32.")
    expert_dtype: AdapterDType | None = Field(None, description="The same for routed experts. Default: dtype.")
    name: Name | None = Field(None, description="Unique among the tenant's adapters.")
    metadata: Metadata = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        shape = self.model_dump(
            include={*LoraSettings.model_fields, "exclude_targets", "init", "train_head", "seed"}, exclude_defaults=True
        )
        if self.sources and shape:
            raise ValueError(f"{min(shape)} cannot be set, since the {self.sources[0]} decides it")
        if not self.sources and self.rank is None:
            raise ValueError("give a rank, or a job, a checkpoint or a peft adapter to start from")
        return self


class AdapterInfo(Answer):
    id: str
    name: str | None
    tenant: str
    model: str
    status: AdapterStatus
    settings: LoraSettings | None = Field(description="Null until stored weights have been read.")
    left_out: tuple[str, ...] = Field((), description="The projections that are narrower than its rank.")
    init: Init | None
    dtype: AdapterDType
    expert_dtype: AdapterDType | None
    step: int = Field(description="Optimizer steps so far.")
    next_seq: int = Field(description="The sequence number after the highest one accepted.")
    tier: Tier | None = Field(description="Where its state was a moment ago. Null: only in its snapshot and the log.")
    metadata: dict[str, str]
    created: datetime
    used: datetime


class StepRecord(Answer):
    step: int
    loss: float | None = Field(description="Of the passes since the step before, divided by their tokens' weights.")
    grad_norm: float


class History(Answer):
    steps: tuple[StepRecord, ...] = Field(description="Oldest first. Loading an earlier state drops those after it.")


class Pruned(Answer):
    adapters: tuple[str, ...] = Field(description="The ids of those that are being deleted.")
