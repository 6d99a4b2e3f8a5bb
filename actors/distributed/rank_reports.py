"""Lets rank code tell its caller how far a long call has come. It needs no Ray."""

from collections import deque
from typing import Any

# Bounded, because nobody collects them under torchrun or in a call without `on_progress`.
_reports: deque[Any] = deque(maxlen=10_000)


def report_progress(value: Any) -> None:
    """Hand a small picklable value to the `on_progress` of the running `RankGroup.call`. It never blocks."""
    _reports.append(value)


def take_reports() -> list[Any]:
    """Remove and return what has been reported, oldest first."""
    taken = []
    try:
        while True:
            taken.append(_reports.popleft())
    except IndexError:
        return taken
