"""The adapter store's lowest tier. Objects are written and deleted behind the calls."""

import contextlib
import itertools
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters import tiers
from pissa_serve.actors.adapters.tiers import StoredTensors
from pissa_serve.actors.adapters.transfers import Transfer, Transfers
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import PissaError, StorageError

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


@dataclass(eq=False)
class Spill:
    key: str
    host_bytes: int
    content: Mapping[str, Tensor] | StoredTensors
    """The tensors stay in host memory until every rank has written its object."""
    wanted: bool = True
    fault: PissaError | None = None
    """Why the last attempt to write it failed."""

    def read(self) -> Mapping[str, Tensor]:
        """In host memory, and not to be changed. Any thread may call this."""
        content = self.content
        return tiers.read_back(content) if isinstance(content, StoredTensors) else content


class Spills:
    """A write that fails is tried again for as long as the spill is wanted, so a fault loses nothing.

    What is not written yet takes host memory beyond `host_bytes`. From a quarter of that on, the tier is `behind`, and
    callers should bring no more. One call's swaps can still add as much as the host holds, and beyond that they wait.
    """

    def __init__(self, storage: ObjectStore, transfers: Transfers, host_bytes: int) -> None:
        self._storage, self._transfers, self._host_bytes = storage, transfers, host_bytes
        self._numbers = itertools.count()
        self._writing: dict[Spill, Transfer] = {}
        self._deleter = ThreadPoolExecutor(1)

    @property
    def behind(self) -> bool:
        return self._unwritten_bytes() > self._host_bytes // 4

    def add(self, tensors: Mapping[str, Tensor], host_bytes: int) -> Spill:
        spill = Spill(f"{dist.get_rank()}-{next(self._numbers)}", host_bytes, tensors)
        self._write(spill, tensors)
        return spill

    def discard(self, spill: Spill) -> None:
        spill.wanted = False
        if spill not in self._writing:
            self._deleter.submit(self._delete, spill.key)

    def wait_for_room(self) -> None:
        """Collective. Raises if a write that it waits for fails."""
        self._wait_down_to(self._host_bytes // 4 + self._host_bytes)

    def flush(self) -> None:
        """The same, until everything has been written and deleted."""
        self._wait_down_to(-1)
        self._deleter.submit(lambda: None).result()

    def _unwritten_bytes(self) -> int:
        return sum(spill.host_bytes for spill in self._writing)

    def _wait_down_to(self, limit: int) -> None:
        while self._writing and self._unwritten_bytes() > limit:
            spill, transfer = next(iter(self._writing.items()))
            self._transfers.finish(transfer)
            if spill in self._writing and spill.fault:
                raise spill.fault

    def _write(self, spill: Spill, tensors: Mapping[str, Tensor]) -> None:
        pause = RETRY_SECONDS if spill.fault else 0

        def write() -> StoredTensors:
            time.sleep(pause)
            return tiers.spill(tensors, self._storage, spill.key)

        def end(outcome: StoredTensors | PissaError) -> None:
            del self._writing[spill]
            if not spill.wanted:
                self.discard(spill)
            elif isinstance(outcome, PissaError):
                if spill.fault is None and dist.get_rank() == 0:
                    logger.warning("An adapter stays in host memory until it can be written: %s", outcome)
                spill.fault = outcome
                self._write(spill, tensors)
            else:
                spill.content = outcome

        self._writing[spill] = self._transfers.begin(write, end)

    def _delete(self, key: str) -> None:
        with contextlib.suppress(StorageError):  # a leftover object costs only space
            self._storage.delete(key)
