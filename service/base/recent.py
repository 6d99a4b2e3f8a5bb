"""A cache whose oldest entries make way."""

import threading
import time
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

Value = TypeVar("Value")


class _Kept(NamedTuple, Generic[Value]):
    value: Value
    weight: int
    expires: float


class Recent(Generic[Value]):
    """Holds values for at most `seconds`, up to a total weight. Any thread may use it."""

    def __init__(self, seconds: float, capacity: int) -> None:
        self._seconds, self._capacity, self._weight = seconds, capacity, 0
        self._kept: OrderedDict[str, _Kept[Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> Value | None:
        kept = self._kept.get(key)
        return kept.value if kept and time.monotonic() < kept.expires else None

    def put(self, key: str, value: Value, weight: int = 1, since: float | None = None) -> None:
        """`since` is the monotonic time from which its age counts, by default now."""
        present = time.monotonic()
        with self._lock:
            self._remove(key)
            self._kept[key] = _Kept(value, weight, (since or present) + self._seconds)
            self._weight += weight
            while self._kept:
                oldest = next(iter(self._kept))
                if self._weight <= self._capacity and self._kept[oldest].expires > present:
                    break
                self._remove(oldest)

    def drop(self, key: str) -> None:
        with self._lock:
            self._remove(key)

    def values(self) -> list[Value]:
        with self._lock:
            return [kept.value for kept in self._kept.values()]

    def _remove(self, key: str) -> None:
        if kept := self._kept.pop(key, None):
            self._weight -= kept.weight
