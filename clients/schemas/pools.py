"""A trainer pool: one frozen base on a group of ranks."""

from typing import Annotated, Literal

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer, DType, Location
from pissa_serve.clients.schemas.layout import Layout, LayoutOptions
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS

PoolStatus = Literal["starting", "ready", "recovering", "failed", "stopped"]
Tier = Literal["device", "host", "storage"]
Seconds = Annotated[float, Field(gt=0, le=1e9)]


class PoolRequest(LayoutOptions):
    """Budgets are for each rank."""

    model: Location = Field(description="A Hub id, a folder or an s3:// prefix.")
    revision: str | None = Field(None, min_length=1, max_length=200, description="A Hub branch, tag or commit.")
    name: Location | None = Field(None, description="What tenants pass as `model`. Default: the model.")
    dtype: DType | None = Field(None, description="The base's dtype. Default: the checkpoint's.")

    max_sequence_tokens: int | None = Field(
        None, ge=1, le=MAX_SEQUENCE_TOKENS, description="Default: the model's context length, up to 32,768."
    )
    micro_batch_tokens: int = Field(2048, ge=1, le=MAX_SEQUENCE_TOKENS)
    cache_tokens: int = Field(2**16, ge=1, le=2**40, description="The key-value cache for all sampling together.")
    device_bytes: int = Field(4 * 2**30, ge=1, le=2**60, description="For adapters on the device.")
    host_bytes: int = Field(4 * 2**30, ge=0, le=2**60, description="For adapters in host memory.")
    mixing: bool = Field(True, description="Pack several adapters into one pass. Off: results repeat bit for bit.")
    recompute: bool = Field(False, description="Recompute activations in the backward pass, to save memory.")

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


class PoolState(Answer):
    """What only a running pool knows."""

    status: PoolStatus
    error: Problem | None = Field(None, description="Why it failed to start or is recovering.")
    ranks: tuple[RankInfo, ...] = ()
    queued_requests: int = 0
    adapter_bytes: dict[Tier, int] = Field({}, description="What adapters take on each rank, by tier.")
    micro_batch_tokens: int | None = Field(None, description="Below the setting once a rank has run out of memory.")
    recoveries: int = Field(0, description="How often the present coordinator has rebuilt the ranks.")


class PoolInfo(PoolState, BaseFacts):
    id: str
    name: str = Field(description="What tenants pass as `model`.")
    settings: PoolRequest = Field(description="With nothing left open.")


class PoolList(Answer):
    pools: tuple[PoolInfo, ...]
