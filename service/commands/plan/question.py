"""What a user asks of `pissa plan`."""

from typing import Self

from pydantic import Field, model_validator

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.base import DType, Location
from pissa_serve.clients.schemas.layout import MAX_RANKS
from pissa_serve.clients.schemas.lora import Exclusions, ExpertSharing, LoraRank
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS
from pissa_serve.service.base.memory.hardware import GIB, Hardware, host_memory, this_machine


class Question(Exclusions):
    model: Location
    revision: str | None = Field(None, min_length=1, max_length=200)
    dtype: DType | None = None
    gpus: int | None = Field(None, ge=0, le=MAX_RANKS)
    gpu_gib: float | None = Field(None, gt=0, le=2**20)
    rank: LoraRank = 16
    expert_rank: LoraRank | None = None
    expert_sharing: ExpertSharing = "none"
    init: Init = "pissa"
    tenants: int = Field(1, ge=1, le=10**9)
    sequence_tokens: int | None = Field(None, ge=1, le=MAX_SEQUENCE_TOKENS)

    @model_validator(mode="after")
    def _check_machine(self) -> Self:
        if self.gpus == 0 and self.gpu_gib:
            raise ValueError("--gpu-gib needs at least one GPU")
        return self

    def hardware(self) -> Hardware:
        """What was left open is as on this machine."""
        if self.gpus == 0:
            return Hardware(0, host_memory())
        if self.gpus and self.gpu_gib:
            return Hardware(self.gpus, int(self.gpu_gib * GIB))
        here = this_machine(of_cards=min)
        if self.gpu_gib:
            return Hardware(max(1, here.gpus if here else 0), int(self.gpu_gib * GIB))
        if here is None or (self.gpus and not here.gpus):
            raise InvalidRequestError(
                "Say how much memory each GPU has, as in --gpu-gib 80. This machine does not tell."
            )
        return Hardware(self.gpus or here.gpus, here.memory_bytes)
