"""Ends a call without a deadline whose ranks have frozen or are stuck."""

import time
from collections.abc import Sequence

from pissa_serve.clients.errors import RankError

FROZEN_SECONDS = 600
"""So long may a rank's process answer nothing."""
STUCK_SECONDS = 600
"""So long may all ranks stand still. One alone may wait longer, for a peer that is at work."""


class Watchdog:
    def __init__(self, ranks: int) -> None:
        self._heard, self._moved = [time.monotonic()] * ranks, [time.monotonic()] * ranks
        self._pulses: list[object] = [None] * ranks

    def hear(self, rank: int, pulse: object, progressed: bool) -> None:
        self._heard[rank] = time.monotonic()
        if progressed or pulse != self._pulses[rank]:
            self._pulses[rank], self._moved[rank] = pulse, time.monotonic()

    def check(self, busy: Sequence[int]) -> None:
        """`busy` are the ranks that have not ended the call."""
        for rank, heard in enumerate(self._heard):
            if time.monotonic() - heard > FROZEN_SECONDS:
                raise RankError(f"Rank {rank} has shown no sign of life for {FROZEN_SECONDS} s.")
        if busy and time.monotonic() - max(self._moved[rank] for rank in busy) > STUCK_SECONDS:
            ranks = ", ".join(map(str, busy))
            raise RankError(f"The ranks that are at work ({ranks}) have been stuck in one call for {STUCK_SECONDS} s.")
