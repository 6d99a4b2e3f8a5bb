"""A request that a pool has accepted, and in time its outcome."""

from typing import Annotated, Generic, Literal

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer, Item, Schema, at_most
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
    ids: Annotated[
        list[str], Field(min_length=1, max_length=MAX_WAITED_FUTURES, fail_fast=True), at_most(MAX_WAITED_FUTURES)
    ]
    wait: float = Field(0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the first of them to end.")
