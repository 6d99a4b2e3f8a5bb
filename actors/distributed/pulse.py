"""Tells a rank that is at work from one that is stuck in a single call, such as a kernel that never ends."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_patient: list[None] = []


@contextmanager
def excused() -> Iterator[None]:
    """For a single call that may rightly take very long, and has timeouts of its own."""
    _patient.append(None)
    try:
        yield
    finally:
        _patient.pop()


class Pulse:
    """Watches the thread that made it. A thread that waits for a GPU spins, so there its CPU time proves nothing."""

    def __init__(self, on_gpu: bool) -> None:
        self._thread, self._on_gpu = threading.get_ident(), on_gpu

    def take(self) -> object:
        """For another thread to call. While the value stays the same, the watched one has got no further."""
        if _patient:
            return time.monotonic()
        frame = sys._current_frames().get(self._thread)
        place = (id(frame), frame.f_lasti) if frame else None
        if self._on_gpu or not hasattr(time, "pthread_getcpuclockid"):
            return place
        return place, int(time.clock_gettime(time.pthread_getcpuclockid(self._thread)))
