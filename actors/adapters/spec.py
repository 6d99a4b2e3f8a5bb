"""What an adapter is and where it starts from. No torch."""

from dataclasses import dataclass

from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import AdapterDType


@dataclass(frozen=True)
class AdapterSpec:
    settings: LoraSettings
    init: Init
    seed: int = 0
    """Decides LoRA's random A. Nothing else in training is random."""
    dtype: AdapterDType = "float32"
    """What the adapter's products are computed in. Its weights and Adam state are always fp32."""
    expert_dtype: AdapterDType | None = None
    """The same for routed experts. Default: `dtype`."""

    @property
    def terms(self) -> int:
        """How many products of its rank make its update."""
        return 2 if self.init == "pissa" else 1

    @property
    def kinds(self) -> tuple[str, ...]:
        """The fp32 values that it keeps for each parameter."""
        return "weight", "exp_avg", "exp_avg_sq", *(["start"] if self.init == "pissa" else [])


@dataclass(frozen=True)
class FromCheckpoint:
    location: str
    optimizer: bool = True
    """Whether to take Adam's state, the step count and any pending gradient along."""


@dataclass(frozen=True)
class FromPeft:
    location: str
    start: str | None = None
    """For a PiSSA adapter, the step-zero checkpoint of the init job on whose residual it was trained."""


Origin = FromCheckpoint | FromPeft | None
"""None: a fresh adapter."""
