"""What the log holds of each kind of request. It is stored, so a field can be added but never changed."""

from pissa_serve.clients.schemas.base import Schema
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import AdamSettings, AdapterDType, ForwardRequest, PassRequest


class Nothing(Schema):
    pass


class Source(Schema):
    """Stored weights that the tenant was allowed to read. No location: a fresh adapter."""

    location: str | None = None
    peft: bool = False
    optimizer: bool | None = None


class Frozen(Schema):
    """A checkpoint to sample from."""

    id: str
    location: str
    dtype: AdapterDType
    expert_dtype: AdapterDType | None


class Sampling(Schema):
    request: SampleRequest
    seed: int
    frozen: Frozen | None


PAYLOADS: dict[Kind, type[Schema]] = {
    "create": Source,
    "load": Source,
    "forward": ForwardRequest,
    "forward_backward": PassRequest,
    "optim_step": AdamSettings,
    "save": SaveRequest,
    "sample": Sampling,
    "delete": Nothing,
    "skip": Nothing,
}
