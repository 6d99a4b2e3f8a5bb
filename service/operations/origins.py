"""Finds the stored weights that a request names, if the principal may read them."""

import os

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.adapters import Origin
from pissa_serve.service.base.access import Access
from pissa_serve.service.base.places import STORE, is_own, located, real, recorded
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.jobs.artifacts import check_not_replaced
from pissa_serve.service.operations.checkpoints import kept_checkpoint
from pissa_serve.service.operations.uploads import used_upload
from pissa_serve.service.records import names
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.holds import held_together
from pissa_serve.service.records.jobs import find_job
from pissa_serve.service.records.payloads import Source
from pissa_serve.service.records.tables import CheckpointRow, JobRow
from pissa_serve.service.records.team_tables import UploadRow


def locate(settings: Settings, database: Database, principal: Principal, origin: Origin) -> Source:
    access, location, peft = Access(settings, principal), origin.checkpoint or origin.peft, origin.peft is not None
    with database.transaction() as session:
        job = find_job(session, principal, origin.job, shared=True) if origin.job else None
        if job and job.files is None:
            raise ConflictError(f"Job {job.id} has no checkpoint: its status is {job.status}.")
        row = _record(session, principal, location, origin) if location else None
    start = None
    if job:
        path = f"{job.request['output']}/checkpoint"
        readable = access.readable_part(located(settings, path), job.tenant, job.place)
        start = path if is_own(path) else recorded(settings, real(readable))
        check_not_replaced(job, open_store(located(settings, job.request["output"])))
    if location is None:
        return Source(location=start, optimizer=origin.optimizer) if start else Source()
    if row is None:
        location = recorded(settings, real(access.readable(location)))
    else:  # only the server writes there, though a copy's files may lie in another tenant's home
        location, peft = row.location, isinstance(row, UploadRow) or row.format == "peft"
    return Source(location=location, peft=peft, optimizer=origin.optimizer, start=start)


def _record(session: Session, principal: Principal, text: str, origin: Origin) -> CheckpointRow | UploadRow | None:
    """None: the text is a folder or a prefix."""
    if origin.peft and names.is_id(text, "upload"):
        if not (upload := used_upload(session, principal, text)).complete:
            raise ConflictError(f"The upload {upload.id} has not been finished.")
        return upload
    if not names.is_id(text := names.checkpoint_id(session, principal, text), "checkpoint"):
        if "@" in text and "/" not in text and not os.path.lexists(text):  # else a folder beside the server
            raise NotFoundError(f"There is no checkpoint {text[:100]!r}.")
        return None
    row = kept_checkpoint(session, principal, text)
    if row.format == "merged":
        raise InvalidRequestError(f"{row.id} is a merged model, not an adapter. Start a pool on it.")
    if origin.job:
        raise InvalidRequestError(f"{row.id} was not trained on a residual. Give it without the job.")
    if row.format == "peft" and origin.optimizer:
        raise InvalidRequestError(f"{row.id} is an export, which has no optimizer state.")
    return row


def hold(session: Session, source: Source) -> str | None:
    """Pins all that the source names. Gives what its request holds."""
    for path in source.locations:
        pin(session, path)
    return held_together(source.locations)


def pin(session: Session, path: str | None) -> None:
    """In the transaction that logs a request which reads there. A deletion then either came first, or sees its hold."""
    if path is None or not is_own(path):
        return
    folder, _, name = path.rpartition("/")
    saved = select(CheckpointRow.kept()).where(CheckpointRow.location == path)
    jobs = select(~JobRow.deleted).where(JobRow.place == folder)
    kept = session.scalars((saved if names.is_id(name, "checkpoint") else jobs).with_for_update(read=True)).all()
    if kept and not any(kept):
        raise NotFoundError(f"The weights at {path.removeprefix(STORE)} have been deleted.")
