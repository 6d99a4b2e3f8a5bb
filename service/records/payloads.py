"""What the log holds of each kind of request. It states every value, so no default has a say in a replay.

It is stored: a change here, or in a schema used here, needs a migration.
"""

from typing import Annotated, Any, Self

import msgpack
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from pissa_serve.clients.schemas.base import ADDED, GrownSchema, Schema
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import AdapterDType, Loss, StepRequest


class Nothing(Schema):
    pass


class Pass(Schema):
    """A `forward`, a `forward_backward` or a `train_step`."""

    columns: Columns
    loss: Loss
    return_logprobs: bool
    reference: bool
    step: StepRequest | None

    @classmethod
    def of(
        cls,
        columns: Columns,
        loss: Loss,
        return_logprobs: bool = True,
        reference: bool = False,
        step: StepRequest | None = None,
    ) -> Self:
        stated = Loss(name=loss.name, **loss.settings)
        return cls(columns=columns, loss=stated, return_logprobs=return_logprobs, reference=reference, step=step)


class Source(GrownSchema):
    """Stored weights that the tenant was allowed to read. No location: a fresh adapter."""

    location: str | None = None
    peft: bool = False
    optimizer: bool | None = None
    start: Annotated[str | None, ADDED] = None
    """For a PEFT adapter that was trained on an init job's residual, that job's checkpoint."""

    @property
    def locations(self) -> list[str]:
        return [path for path in (self.location, self.start) if path is not None]


class Frozen(GrownSchema):
    """A checkpoint to sample from."""

    id: str
    location: str
    dtype: AdapterDType
    expert_dtype: AdapterDType | None
    save: Annotated[str | None, ADDED] = None
    """The request that writes it, if that had not ended yet."""


class Sampling(Schema):
    request: SampleRequest
    seed: int
    frozen: Frozen | None


PAYLOADS: dict[Kind, type[Schema]] = {
    "create": Source,
    "load": Source,
    "forward": Pass,
    "forward_backward": Pass,
    "train_step": Pass,
    "optim_step": StepRequest,
    "save": SaveRequest,
    "sample": Sampling,
    "delete": Nothing,
    "skip": Nothing,
}


def pack_payload(payload: Schema) -> bytes:
    packed: bytes = msgpack.packb(payload.model_dump())
    return packed


def unpack_payload(kind: Kind, packed: bytes) -> Any:
    return PAYLOADS[kind].model_validate(msgpack.unpackb(packed))


def pack_result(result: BaseModel) -> bytes:
    """Times become text, as in JSON, and columns stay bytes."""
    packed: bytes = msgpack.packb(result.model_dump(), default=to_jsonable_python)
    return packed
