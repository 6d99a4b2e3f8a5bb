"""Whether the files at a job's output are still its own. Anyone may remove them, and publish others there."""

from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from pissa_serve.actors.formats.documents import read_document
from pissa_serve.actors.storage.store import ObjectInfo, ObjectStore, open_store
from pissa_serve.clients.errors import NotFoundError, PissaError
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME, Manifest
from pissa_serve.service.records.tables import JobRow


class _Summary(NamedTuple):
    created: datetime
    sizes: dict[str, int]


def check_artifact(job: JobRow, output: ObjectStore) -> None:
    """Raise unless the output holds what the job published, or found there."""
    if (found := _summary(output)) is None:
        raise NotFoundError(f"The artifact of job {job.id} is gone: it is no longer at {output.location}.")
    _check_own(job, output, found)


def check_not_replaced(job: JobRow, output: ObjectStore) -> None:
    """For a request that a pool will read. Files that cannot be read now are left to it, since they may come back."""
    try:
        found = _summary(output)
    except PissaError:
        return
    if found:
        _check_own(job, output, found)


def _check_own(job: JobRow, output: ObjectStore, found: _Summary) -> None:
    """A manifest is written once, and a job never ends before the time in its own."""
    replaced = f"The artifact of job {job.id} is gone: {output.location} now holds another."
    if found.sizes != job.files:
        raise NotFoundError(replaced)
    if job.finished and found.created.timestamp() > job.finished.timestamp():
        # The first release took a job's end from the server's clock alone, and kept nothing else to go by.
        raise NotFoundError(
            f"{replaced} Its manifest is dated after the job's end. If that is only a node's clock, submit the job "
            "again with this output: the new job takes the files as they are."
        )


def _summary(output: ObjectStore) -> _Summary | None:
    manifest = next((info for info in output.list(recursive=False) if info.key == MANIFEST_NAME), None)
    return _read_summary(output.location, manifest) if manifest else None


@lru_cache(maxsize=64)
def _read_summary(location: str, version: ObjectInfo) -> _Summary:
    """Kept by version, since a download asks for every range and a manifest may have many megabytes."""
    manifest = read_document(open_store(location), version.key, Manifest)
    return _Summary(manifest.created, {name: file.size for name, file in manifest.files.items()})
