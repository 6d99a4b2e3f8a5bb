"""All that a pool knows between two calls. It can be rebuilt from the log, and is thrown away with the ranks."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pissa_serve.actors.adapters.spec import AdapterSpec, Origin
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex
from pissa_serve.actors.training.calls import Passed
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.checkpoints import EXPORTS
from pissa_serve.clients.schemas.manifest import FileRecord
from pissa_serve.clients.schemas.pools import PoolRequest, Tier
from pissa_serve.service.base.places import is_servers_choice
from pissa_serve.service.pools.planning.scheduler import Scheduler
from pissa_serve.service.records.entries import Ending, Gradient, Logged

PASSES = ("forward", "forward_backward", "train_step")
STARTS = ("create", "load")
Files = dict[str, FileRecord]


@dataclass(frozen=True)
class Capacity:
    """What the ranks have room for, all together."""

    micro_batch_tokens: int
    micro_batches: int
    """As many as keep every replica and pipeline stage at work."""
    cache_tokens: int
    branching: bool = False
    """Whether sequences that begin alike can share that part."""

    @property
    def pass_tokens(self) -> int:
        return self.micro_batch_tokens * self.micro_batches


class Piece(NamedTuple):
    """Sequences of a request that go into one pass."""

    sequences: list[int]
    tokens: int
    """Those that sequences share count once."""
    load: int
    """The room that they take. However long a sequence is, it takes only one micro-batch."""


@dataclass(frozen=True)
class Start:
    """What the ranks make their copy of an adapter from."""

    spec: AdapterSpec
    origin: Origin
    seq: int = 0
    """The last request that it reflects."""
    replay: tuple[Logged, ...] = ()
    """What has changed the adapter since."""
    gradient: Gradient = field(default_factory=Gradient)
    """That of the stored weights that a creation or a load takes."""


@dataclass(eq=False)
class Request(Logged):
    arrived: float = 0.0
    packed: bytes | None = None
    """A small payload that came with the request's notice."""
    payload: Any = None
    """Read when its turn is near, so that a long queue takes little memory."""
    pieces: list[Piece] = field(default_factory=list)
    results: list[Passed] = field(default_factory=list)
    """Those of the pieces that have run."""
    seconds: float = 0.0
    locating: bool = False
    start: Start | None = None
    """Found for it, and not yet given to the ranks."""
    obstacle: str | None = None
    """The passing fault that it last met."""
    retry_at: float | None = None
    """Set while it rests after that."""
    retries: int = 0

    @property
    def reads_tenants_choice(self) -> bool:
        """Whether a creation or a load has yet to read weights from a place of its tenant's choosing."""
        return self.payload.location is not None and not is_servers_choice(self.payload.location)


@dataclass(eq=False)
class Copy:
    """The ranks' copy of an adapter or of a sampler."""

    name: str
    used: float
    stage: Literal["creating", "unconfirmed", "ready", "fetching"] = "ready"
    """Unconfirmed: it holds what a creation or a load asked for, and the records do not know that yet."""
    tier: Tier = "device"
    fetched: bool = False
    """Whether it has been read back since its last use. It then runs wherever it is, so that it cannot starve."""
    request: Request | None = None
    start: Start | None = None
    """Both say what it is being made for."""


@dataclass(eq=False)
class AdapterQueue:
    """One adapter's requests, in their order."""

    id: str
    tenant: str
    position: int
    """The highest sequence number whose turn has passed."""
    gradient: Gradient
    used: float
    requests: list[Request] = field(default_factory=list)
    waiting_since: int = 0
    """The pool's turn at which it was last served, or got a request after having none."""
    applied: int = 0
    """The last request that the ranks' copy reflects."""
    writes: list["Write"] = field(default_factory=list)
    unsaved_requests: int = 0
    unsaved_seconds: float = 0.0
    snapshot_wanted: bool = False
    snapshot_after: float = 0.0
    failure: PissaError | None = None
    """Why it could not be created. It is deleted next."""

    @property
    def at_gap(self) -> bool:
        return bool(self.requests) and self.requests[0].seq > self.position + 1

    @property
    def unanswered(self) -> list[Request]:
        """The first request that has no answer yet, if any. Whatever goes wrong on the way to it is its failure."""
        return next(([request] for request in self.requests if not request.replay), [])


@dataclass(eq=False)
class Write:
    """A snapshot or a checkpoint on its way to the store."""

    queue: AdapterQueue
    request: Request | None
    """A save; or, for a snapshot, the creation or load that waits for it."""
    location: str
    stage: Literal["writing", "written", "exporting", "exported", "ended", "clearing"] = "writing"
    seq: int = 0
    index: CheckpointIndex | None = None
    files: Files | None = None
    """An export's."""
    published: bool = False

    @property
    def is_snapshot(self) -> bool:
        return self.request is None or self.request.kind != "save"

    @property
    def is_export(self) -> bool:
        return self.request is not None and not self.is_snapshot and self.request.payload.format in EXPORTS

    @property
    def weights(self) -> str:
        """Where the ranks write. An export is made from that."""
        return f"{self.location}/weights" if self.is_export else self.location


@dataclass(eq=False)
class Samplings:
    waiting: dict[str, dict[str, Request]] = field(default_factory=dict)
    """By tenant and id, oldest first."""
    running: dict[str, Request] = field(default_factory=dict)
    cancelled: list[str] = field(default_factory=list)
    """Those that the ranks still hold."""
    turn: int = 0
    """The last that went to sampling."""


@dataclass(eq=False)
class Pool:
    settings: PoolRequest
    capacity: Capacity
    scheduler: Scheduler
    micro_batch_tokens: int
    """Below the capacity's once a rank has run out of memory."""
    requests: dict[str, Request] = field(default_factory=dict)
    """All that have no answer yet, by id."""
    queues: dict[str, AdapterQueue] = field(default_factory=dict)
    samplings: Samplings = field(default_factory=Samplings)
    copies: dict[str, Copy] = field(default_factory=dict)
    creating: list[Copy] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)
    """Copies that the ranks have yet to delete."""
    writes: list[Write] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    """Those that have yet to be committed."""
    paused: set[str] = field(default_factory=set)
    can_swap: bool = True
    draining: bool = False

    turn: int = 0
    """Counts passes and rounds of sampling."""
    trained_at: dict[str, int] = field(default_factory=dict)
    """By tenant, the last turn that held a pass of theirs."""
    quick_calls: dict[str, int] = field(default_factory=dict)
    """By tenant, how many it has had since the last turn."""
    suspect_was_last: bool = True
    """Whether a suspect has had a turn since the last transfer began. If not, no further one may keep it waiting."""
    next_tick: float = 0.0
    last_arrival: float = 0.0
    pass_seconds: float = 0.0
