"""An unfinished artifact: which files are the job's, and which of them a rerun can keep."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from typing import Literal

from pissa_serve.actors.formats.documents import read_document
from pissa_serve.actors.pissa.claim import WORK
from pissa_serve.actors.pissa.plan import InitPlan
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import ArtifactError, ConflictError, NotFoundError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME, FileRecord, MatrixRecord

JOB_KEY = f"{WORK}/job.json"
_RECEIPTS = f"{WORK}/receipts"
_CLUTTER = (".DS_Store", "Thumbs.db")


class UnfinishedJob(Answer):
    """Written before any other file, so that the job's files can always be told from a stranger's."""

    version: Literal[1] = 1
    identity: str
    keys: tuple[str, ...]


class FileReceipt(Answer):
    """Written once a large file is whole. It keeps what the manifest needs to know of the file."""

    version: Literal[1] = 1
    file: FileRecord
    matrices: tuple[MatrixRecord, ...] = ()
    digests: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)


class Workspace:
    def __init__(self, store: ObjectStore) -> None:
        self.store = store

    def unfinished_job(self) -> UnfinishedJob | None:
        with suppress(NotFoundError):
            return read_document(self.store, JOB_KEY, UnfinishedJob)
        return None

    def check_no_foreign_files(self) -> None:
        job = self.unfinished_job()
        ours = set(job.keys if job else ())
        for key in (info.key for info in self.store.list()):
            if key not in ours and not key.startswith(f"{WORK}/") and not key.endswith(_CLUTTER):
                raise ConflictError(
                    f"{self.store.location} already holds other files, such as {key}. Choose an empty destination."
                )

    def begin(self, plan: InitPlan) -> None:
        """Take over the same job's files, or clear away those of a different one."""
        job = UnfinishedJob(identity=_identity(plan), keys=tuple(plan.keys()))
        if self.unfinished_job() == job:
            self.drop_unreceipted()
        else:
            self.clear()
            self.store.put(JOB_KEY, job.model_dump_json().encode())

    def add_receipt(self, key: str, receipt: FileReceipt) -> None:
        self.store.put(_receipt_key(key), receipt.model_dump_json().encode())

    def receipt(self, key: str) -> FileReceipt:
        return read_document(self.store, _receipt_key(key), FileReceipt)

    def receipted(self) -> set[str]:
        return {info.key.removesuffix(".json") for info in self.store.at(_RECEIPTS).list()}

    def is_intact(self, key: str) -> bool:
        with suppress(NotFoundError, ArtifactError):
            return self.receipt(key).file == self.store.measure(key)
        return False

    def drop(self, keys: Iterable[str]) -> None:
        """Remove files with their receipts."""
        for key in keys:
            self.store.delete(_receipt_key(key))
            self.store.delete(key)

    def drop_unreceipted(self) -> None:
        """Remove all of the unfinished job that a rerun cannot use, half-written files included."""
        if job := self.unfinished_job():
            self.store.discard_unfinished([*job.keys, MANIFEST_NAME])
            self.drop(set(job.keys) - self.receipted())

    def clear(self) -> None:
        """Remove all of the unfinished job."""
        self.drop(self.receipted())
        self.drop_unreceipted()
        self.forget()

    def forget(self) -> None:
        """Remove the job's records and leave its files."""
        if not self.store.remote:  # only a folder can hold a part of so small a file
            job = self.unfinished_job()
            self.store.discard_unfinished([JOB_KEY, *map(_receipt_key, job.keys if job else ())])
        for key in self.receipted():
            self.store.delete(_receipt_key(key))
        self.store.delete(JOB_KEY)


def _receipt_key(key: str) -> str:
    return f"{_RECEIPTS}/{key}.json"


def _identity(plan: InitPlan) -> str:
    """Equal for runs whose files can be mixed: same release, source files, settings and layout."""
    parts = (version("pissa-serve"), plan.source.stamp, plan.settings.model_dump_json(exclude={"verify", "output"}))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
