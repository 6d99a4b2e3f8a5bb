"""A trainer pool: one frozen base on a group of ranks."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, SerializerFunctionWrapHandler, field_serializer

from pissa_serve.clients.schemas.base import Answer, DType, Location
from pissa_serve.clients.schemas.layout import Layout, LayoutOptions
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS

PoolStatus = Literal["starting", "ready", "recovering", "failed", "stopped"]
Tier = Literal["device", "host", "storage"]
Kernels = Literal["torch", "transformer-engine"]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
_FROM_MEMORY = "Default: on a GPU, from the memory that the base leaves free."


class PoolRequest(LayoutOptions):
    """Budgets are for each rank."""

    model: Location = Field(description="A Hub id, a folder or an s3:// prefix.")
    revision: str | None = Field(None, min_length=1, max_length=200, description="A Hub branch, tag or commit.")
    name: Location | None = Field(None, description="What tenants pass as `model`. Default: the model.")
    dtype: DType | None = Field(None, description="The base's dtype. Default: the checkpoint's.")

    max_sequence_tokens: int | None = Field(
        None, ge=1, le=MAX_SEQUENCE_TOKENS, description="Default: the model's context length, up to 32,768."
    )
    micro_batch_tokens: int | None = Field(None, ge=1, le=MAX_SEQUENCE_TOKENS, description=_FROM_MEMORY)
    cache_tokens: int | None = Field(
        None, ge=1, le=2**40, description=f"The key-value cache for all sampling together. {_FROM_MEMORY}"
    )
    device_bytes: int | None = Field(None, ge=1, le=2**60, description=f"For adapters on the device. {_FROM_MEMORY}")
    host_bytes: int = Field(4 * 2**30, ge=0, le=2**60, description="For adapters in host memory.")
    mixing: bool = Field(True, description="Pack several adapters into one pass. Off: results repeat bit for bit.")
    recompute: bool = Field(False, description="Recompute activations in the backward pass, to save memory.")
    kernels: Kernels = Field("torch", description="Whose norms and dense linears the base uses.")

    deadline_seconds: Seconds = Field(600, description="Ranks that take longer over one pass are restarted.")
    snapshot_seconds: Seconds = Field(60, description="Snapshot an adapter after so much work on it.")
    snapshot_requests: int = Field(500, ge=1, le=10**6, description="Snapshot an adapter after so many requests.")
    idle_seconds: Seconds = Field(600, description="An adapter unused for so long is snapshotted and leaves memory.")
    gap_seconds: Seconds = Field(30, description="How long later requests wait for a missing sequence number.")


class BaseFacts(Answer):
    layout: Layout
    model_type: str
    vocab_size: int
    targets: tuple[str, ...] = Field(description="The projections that an adapter can target, but for `lm_head`.")


class RankInfo(Answer):
    rank: int
    node: str = Field(description="The start of its Ray node's id.")
    device: str
    host_bytes: int = Field(description="Its process's resident memory.")
    gpu_bytes: int | None = Field(description="What torch has reserved on its GPU.")


class Budgets(Answer):
    """How a rank's device is shared out. The defaults are those of a CPU, whose memory is not the rank's own."""

    micro_batch_tokens: int = 2048
    device_bytes: int = 4 * 2**30
    cache_tokens: int = 2**16


class PoolState(Answer):
    """What only a running pool knows."""

    status: PoolStatus
    error: Problem | None = Field(None, description="Why it failed to start or is recovering.")
    ranks: tuple[RankInfo, ...] = ()
    queued_requests: int = 0
    adapter_bytes: dict[Tier, int] = Field({}, description="What adapters take on each rank, by tier.")
    budgets: Budgets | None = Field(None, description="As set, or as the ranks chose them. Null until they have.")
    micro_batch_tokens: int | None = Field(None, description="Below the setting once a rank has run out of memory.")
    recoveries: int = Field(0, description="How often the present coordinator has rebuilt the ranks.")
    silent_seconds: int = Field(
        0, description="How long it has not answered, being frozen or in one long call. 0 while that is below 5."
    )


class Pause(Answer):
    """A tenant whose requests kept restarting the pool. They stay queued meanwhile."""

    tenant: str
    reason: str
    until: datetime


class PoolInfo(PoolState, BaseFacts):
    id: str
    name: str = Field(description="What tenants pass as `model`.")
    settings: PoolRequest = Field(
        description="With nothing left open. A budget that the ranks have yet to choose shows as on a CPU."
    )
    paused: tuple[Pause, ...] = Field((), description="A tenant sees only its own pause.")

    @field_serializer("settings", mode="wrap")
    def _readable_by_older_clients(self, settings: PoolRequest, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """They refuse settings that they do not know. Without a return type, the schema stays that of the field."""
        return {name: value for name, value in serialize(settings).items() if (name, value) != ("kernels", "torch")}


class PoolList(Answer):
    pools: tuple[PoolInfo, ...]
