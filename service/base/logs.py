"""The service's log: JSON lines in one file a day, to which all its processes on a machine append."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from pissa_serve.service.base.redaction import redact

logger = logging.getLogger("pissa_serve")
_ids: ContextVar[dict[str, object]] = ContextVar("ids")


@contextmanager
def about(**ids: object) -> Iterator[None]:
    """Every line logged within carries these fields."""
    token = _ids.set(_ids.get({}) | ids)
    try:
        yield
    finally:
        _ids.reset(token)


def learn(**ids: object) -> None:
    """Add fields to the enclosing `about`, also from a thread that it started."""
    _ids.get({}).update(ids)


def write_logs(folder: Path, days: int) -> None:
    logger.handlers, logger.propagate = [DailyFiles(folder, days)], False
    logger.setLevel(logging.INFO)


class DailyFiles(logging.Handler):
    """The standard handlers rotate by renaming, which several processes cannot share."""

    def __init__(self, folder: Path, days: int) -> None:
        super().__init__()
        self._folder, self._days = folder, days
        self._open: tuple[date, BinaryIO] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        moment = datetime.fromtimestamp(record.created, UTC)
        fields = {"time": moment.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        line = fields | {"message": redact(self.format(record)), **_ids.get({})}
        try:
            self._file(moment.date()).write(f"{json.dumps(line)}\n".encode())
        except OSError:
            self.handleError(record)

    def _file(self, day: date) -> BinaryIO:
        if self._open is None or self._open[0] < day:
            self._folder.mkdir(parents=True, exist_ok=True)
            for old in self._folder.glob("????-??-??.jsonl"):
                if old.stem < str(day - timedelta(self._days)):
                    old.unlink(missing_ok=True)
            before, self._open = self._open, (day, (self._folder / f"{day}.jsonl").open("ab", buffering=0))
            if before:
                before[1].close()
        return self._open[1]
