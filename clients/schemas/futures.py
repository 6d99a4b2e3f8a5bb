"""A request that a pool has accepted, and in time its outcome."""

from typing import Any, Generic, Literal

from pydantic import Field, field_validator

from pissa_serve.clients.schemas.base import Answer, Item, Schema
from pissa_serve.clients.schemas.problems import Problem

Kind = Literal[
    "create", "forward", "forward_backward", "optim_step", "train_step", "save", "load", "delete", "sample", "skip"
]
FutureStatus = Literal["queued", "succeeded", "failed"]
MAX_WAIT_SECONDS = 30
MAX_WAITED_FUTURES = 1000
MAX_SEQ = 2**53


class Receipt(Answer):
    """The request is recorded, and will run whatever happens to the server."""

    id: str
    kind: Kind
    adapter: str | None
    seq: int | None = Field(description="Its place in the adapter's order.")
    status: FutureStatus
    error: Problem | None


class FutureInfo(Receipt, Generic[Item]):
    result: Item | None


class WaitRequest(Schema):
    ids: list[str] = Field(min_length=1, max_length=MAX_WAITED_FUTURES, fail_fast=True)
    wait: float = Field(0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the first of them to end.")

    @field_validator("ids", mode="before")
    @classmethod
    def _check_count(cls, ids: Any) -> Any:
        """Before the items, of which a large body has millions."""
        if isinstance(ids, list) and len(ids) > MAX_WAITED_FUTURES:
            raise ValueError(f"one call waits for at most {MAX_WAITED_FUTURES:,} futures")
        return ids
