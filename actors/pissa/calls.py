"""The calls that an init job's ranks take, in the order in which they come. No torch."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.clients.schemas.manifest import Verification


@dataclass(frozen=True)
class FindDamaged(RankCall[list[str]]):
    """Of each rank's share of an earlier run's files, those that no longer match their receipts."""

    keys: Set[str]


@dataclass(frozen=True)
class FetchSource(RankCall[None]):
    """Download what each rank will read for these two calls."""

    decompose: "Decompose"
    write: "WriteFiles"


@dataclass(frozen=True)
class Decompose(RankCall[None]):
    keys: Set[str]
    """The checkpoint's shards that are still to be made."""


@dataclass(frozen=True)
class WriteFiles(RankCall[None]):
    owners: Mapping[str, int]
    """The rank that writes each file."""


@dataclass(frozen=True)
class HashSource(RankCall[str]):
    """The source's fingerprint, where no residual is written, which would hash every tensor on its way."""


@dataclass(frozen=True)
class Verify(RankCall[Verification | None]):
    """The first rank has the result."""
