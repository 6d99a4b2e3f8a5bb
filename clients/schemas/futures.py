"""A request that a pool has accepted, and in time its outcome."""

from typing import Generic, Literal

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer, Item
from pissa_serve.clients.schemas.problems import Problem

Kind = Literal[
    "create", "forward", "forward_backward", "optim_step", "train_step", "save", "load", "delete", "sample", "skip"
]
FutureStatus = Literal["queued", "succeeded", "failed"]
MAX_WAIT_SECONDS = 30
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
