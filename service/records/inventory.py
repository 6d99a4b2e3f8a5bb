"""The files that the records name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.actors.formats.checkpoint_index import CHECKPOINT_NAME
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, JobRow, now
from pissa_serve.service.records.team_tables import UploadRow


@dataclass(frozen=True)
class Holding:
    """One record's folder."""

    kind: Literal["snapshot", "checkpoint", "artifact", "upload"]
    record: str
    """The id of the adapter, the checkpoint, the job or the upload."""
    path: str
    files: dict[str, int | None]
    """By name, the sizes as far as the record has them. A snapshot's index names its other files."""
    needed: bool = True
    """False: it is being made or removed, so its files may be missing."""


def holdings(session: Session) -> Iterator[Holding]:
    snapshots = select(AdapterRow).where(AdapterRow.snapshot.is_not(None), AdapterRow.snapshot_seq >= 0)
    for adapter in session.scalars(snapshots):
        needed = adapter.status != "deleted"
        yield Holding("snapshot", adapter.id, adapter.snapshot or "", {CHECKPOINT_NAME: None}, needed)
    for saved in session.scalars(select(CheckpointRow)):
        sizes = {name: file["size"] for name, file in saved.files.items()}
        needed = saved.expires is None or saved.expires > now()
        yield Holding("checkpoint", saved.id, saved.location, sizes, needed)
    for upload in session.scalars(select(UploadRow)):
        sizes = {name: file["size"] for name, file in upload.files.items() if upload.complete}
        yield Holding("upload", upload.id, upload.location, sizes, upload.complete and upload.expires > now())
    for job in session.scalars(select(JobRow)):
        files = {MANIFEST_NAME: None, **job.files} if job.files else {}
        yield Holding("artifact", job.id, job.place, files, needed=bool(files) and not job.deleted)
