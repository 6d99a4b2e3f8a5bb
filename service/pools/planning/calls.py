"""What a pool can do next. Each call says what its outcome is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pissa_serve.actors.training.calls import RunPass, RunSampling, TakeSteps
from pissa_serve.clients.errors import PissaError
from pissa_serve.service.pools.planning.state import AdapterQueue, Copy, Files, Request, Start, Write
from pissa_serve.service.records.entries import Ending


@dataclass(frozen=True)
class Call:
    """Unless it says otherwise, its outcome is None, or the PissaError with which it was refused."""

    requests: Sequence[Request]
    """Those that it works for, which is all that blame after a crash needs."""


@dataclass(frozen=True)
class Wait(Call):
    """For a request or for a transfer's end."""

    seconds: float
    poll: bool
    """Whether the ranks have transfers, and must be asked for news."""


@dataclass(frozen=True)
class Tick(Call):
    """Once a second: look at the log and the ranks. Its outcome is the set of paused tenants."""


@dataclass(frozen=True)
class Read(Call):
    """Its outcome is the requests' payloads, by id. One that has been cancelled has none."""


@dataclass(frozen=True)
class Dismiss(Call):
    """End requests that will not run: those cancelled or given up, and numbers that were only used up."""


@dataclass(frozen=True)
class Commit(Call):
    """Its outcome is the ids of those that a cancel has overtaken."""

    endings: Sequence[Ending]


@dataclass(frozen=True)
class CloseGap(Call):
    """Pass over missing sequence numbers. Its outcome is whether they were all still missing."""

    queue: AdapterQueue


@dataclass(frozen=True)
class Locate(Call):
    """Begin to find out what the copy that its request needs is made from. The transfer ends in `Located`."""


@dataclass(frozen=True)
class Create(Call):
    """Have the ranks begin to make a copy."""

    name: str
    start: Start
    frozen: bool


@dataclass(frozen=True)
class Fetch(Call):
    """Have the ranks begin to read a copy back from the store."""

    copy: Copy


@dataclass(frozen=True)
class Drop(Call):
    """Delete a copy. Nothing is lost: the snapshot and the log hold all that was answered."""

    name: str


@dataclass(frozen=True)
class Confirm(Call):
    """Answer a fresh adapter's creation. Its seed stands in for a snapshot."""

    start: Start


@dataclass(frozen=True)
class EndAdapter(Call):
    """Record an adapter's deletion, which ends all its requests."""

    queue: AdapterQueue


@dataclass(frozen=True)
class BeginWrite(Call):
    """Have the ranks copy an adapter and begin to write it. Its outcome is a `Begun`."""

    queue: AdapterQueue
    request: Request | None
    freeze: bool = False
    """Whether to keep the copy on the ranks too, which spares reading it back to sample from."""


class Begun(NamedTuple):
    write: Write
    frozen: str | None = None
    """The name of the copy that was kept."""


@dataclass(frozen=True)
class Export(Call):
    """Begin to turn written weights into an export. The transfer ends in `Exported`."""

    write: Write


@dataclass(frozen=True)
class Publish(Call):
    """Record a snapshot or a checkpoint, and answer its request."""

    write: Write
    start: Start | None


@dataclass(frozen=True)
class Clear(Call):
    """Begin to remove a failed write, or the snapshots that it replaces. The transfer ends in `Cleared`."""

    write: Write


@dataclass(frozen=True)
class Step(Call):
    """Its outcome is the ranks' result."""

    queues: Sequence[AdapterQueue]
    message: TakeSteps


class Share(NamedTuple):
    """Who pays for a turn."""

    leader: str
    waiting: frozenset[str]
    """All tenants with work that could have run."""
    exempt: frozenset[str]
    """Those whose other work is overdue. They ride along for free, so that they come to lead."""


@dataclass(frozen=True)
class Train(Call):
    """One pass, with the next piece of each queue's first request. Its outcome is the ranks' result."""

    queues: Sequence[AdapterQueue]
    message: RunPass
    share: Share


@dataclass(frozen=True)
class Generate(Call):
    """A few more tokens for all its requests. Its outcome is the ranks' result."""

    message: RunSampling
    share: Share | None
    """None: it only has the ranks forget cancelled requests."""


class Located(NamedTuple):
    request: Request
    start: Start | PissaError


class Exported(NamedTuple):
    write: Write
    files: Files | PissaError


class Cleared(NamedTuple):
    write: Write


TransferEnd = Located | Exported | Cleared
"""Of a transfer that the coordinator runs beside its calls. Those of the ranks end in `News`."""
