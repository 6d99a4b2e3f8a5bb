"""The calls that a pool's ranks take, and their replies. No torch.

No call waits for the object store. One that needs it begins a transfer, whose end comes with a later reply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pissa_serve.actors.adapters.spec import AdapterSpec, Origin
from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex
from pissa_serve.actors.sampling.drafts import Draft, Heard
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.training.orders import PassWork, StoreStatus
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.manifest import SourceRecord
from pissa_serve.clients.schemas.pools import Budgets, Tier
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.clients.schemas.training import AdamSettings, StepResult

Result = TypeVar("Result")


@dataclass(frozen=True)
class News:
    """What has happened beside the calls since the last reply."""

    created: Mapping[str, PissaError | None] = field(default_factory=dict)
    """By adapter."""
    fetched: Mapping[str, PissaError | None] = field(default_factory=dict)
    """By adapter."""
    saved: Mapping[str, CheckpointIndex | PissaError] = field(default_factory=dict)
    """By location."""
    moved: Mapping[str, Tier] = field(default_factory=dict)
    """The present tier of each adapter that is new or has changed it."""
    can_swap: bool = True
    """False while making room on the device would wait for the object store."""


@dataclass(frozen=True)
class Reply(Generic[Result]):
    result: Result | PissaError
    """An error is a refusal, after which the ranks are still in step."""
    news: News


@dataclass(frozen=True)
class Passed:
    """The result of one `PassWork`."""

    loss: float
    weight: float
    """The sum of its tokens' absolute weights."""
    logprobs: bytes
    """float32, or empty where they were not asked for."""
    step: StepResult | None = None


@dataclass(frozen=True)
class Describe(RankCall[tuple[SourceRecord, Budgets]]):
    pass


@dataclass(frozen=True)
class Status(RankCall[StoreStatus]):
    pass


@dataclass(frozen=True)
class Poll(RankCall[None]):
    """Only asks for news, and waits up to so long for a transfer to end."""

    seconds: float = 0.0


@dataclass(frozen=True)
class BeginCreate(RankCall[None]):
    """Its end is in `News.created`; without an origin, that of its own reply. A frozen adapter only runs forward."""

    name: str
    spec: AdapterSpec
    origin: Origin = None
    frozen: bool = False


@dataclass(frozen=True)
class BeginFetch(RankCall[None]):
    """Read an adapter back from the storage tier. Its end is in `News.fetched`, also if it was not there."""

    name: str


@dataclass(frozen=True)
class BeginSave(RankCall[None]):
    """Copy the adapter, which is then free to change. `News.saved` says when the whole checkpoint is stored."""

    name: str
    location: str
    optimizer: bool


@dataclass(frozen=True)
class Freeze(RankCall[None]):
    """Keep the adapter as it is now, to sample from while training goes on."""

    name: str
    frozen_name: str


@dataclass(frozen=True)
class Delete(RankCall[None]):
    """A fetch of it that is under way is dropped, with no news."""

    name: str


@dataclass(frozen=True)
class RunPass(RankCall[list[Passed | PissaError]]):
    """One result for each work, whose failure touches no other. With `backward`, an adapter may appear once."""

    works: Sequence[PassWork]
    backward: bool
    micro_batch_tokens: int
    prefetch: Sequence[str] = ()
    """Adapters that are wanted next. Those in host memory are copied to the device meanwhile, as far as it has room."""


@dataclass(frozen=True)
class TakeSteps(RankCall[list[StepResult | PissaError]]):
    steps: Sequence[tuple[str, AdamSettings | None]]
    """None drops the adapter's pending gradient, and takes no step."""


@dataclass(frozen=True)
class RunSampling(RankCall[dict[str, SampleResult | PissaError]]):
    """Forget the cancelled requests, start the new, give all up to `steps` more tokens, and return those that end."""

    new: Sequence[SampleWork]
    steps: int
    cancelled: Sequence[str] = ()


@dataclass(frozen=True)
class Peek(RankCall[dict[str, Draft]]):
    """The tokens that unfinished sampling requests have got beyond those that were heard."""

    heard: Mapping[str, Heard]
