"""A backup's layout: `pissa.db`, which is SQLite whatever the server uses, `admin.key`, `store/` and the index."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Literal, TypeVar

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.manifest import FileRecord

INDEX, RECORDS, FILES = "backup.json", "pissa.db", "store"
COPIES_AT_ONCE = 8
Result = TypeVar("Result")


class BackupIndex(Answer):
    """Written last. Without it there is no backup."""

    version: Literal[1] = 1
    id: str
    created: datetime
    files: dict[str, FileRecord]
    left_out: tuple[str, ...] = Field(description="What records name outside the store.")
    faults: tuple[str, ...] = Field(description="Files that the server's store lacked.")


def for_each(copy: Callable[[str], Result], keys: Iterable[str]) -> dict[str, Result]:
    keys, threads = list(keys), ThreadPoolExecutor(COPIES_AT_ONCE)
    try:
        return dict(zip(keys, threads.map(copy, keys), strict=True))
    finally:
        threads.shutdown(cancel_futures=True)
