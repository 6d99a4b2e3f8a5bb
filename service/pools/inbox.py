"""What other threads have for the engine."""

import threading
from collections import deque
from typing import NamedTuple

from pissa_serve.service.pools.planning.calls import TransferEnd
from pissa_serve.service.records.notices import Accepted


class Cancelled(NamedTuple):
    request_id: str


class Released(NamedTuple):
    adapter_id: str


Hint = Accepted | Cancelled | Released
"""From the API. None is needed: the log is searched every second, and idle adapters leave in time."""


class Inbox:
    def __init__(self) -> None:
        self._letters: deque[Hint | TransferEnd] = deque()
        self._woken = threading.Event()

    def put(self, *letters: Hint | TransferEnd) -> None:
        """Ends a wait, even with none."""
        self._letters.extend(letters)
        self._woken.set()

    def wait(self, seconds: float) -> bool:
        """Whether it was woken."""
        return self._woken.wait(seconds)

    def take(self) -> list[Hint | TransferEnd]:
        self._woken.clear()
        return [self._letters.popleft() for _ in range(len(self._letters))]
