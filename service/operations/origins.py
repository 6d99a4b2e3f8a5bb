"""Finds the stored weights that a request names, if the principal may read them."""

import re

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.adapters import Origin
from pissa_serve.service.base.access import Access
from pissa_serve.service.base.places import STORE, is_own, located, real, recorded
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.checkpoints import kept_checkpoint
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.holds import held_together
from pissa_serve.service.records.jobs import find_job
from pissa_serve.service.records.payloads import Source
from pissa_serve.service.records.tables import CheckpointRow, JobRow

_CHECKPOINT_ID = re.compile(r"checkpoint-[0-9a-f]{16}")


def locate(settings: Settings, database: Database, principal: Principal, origin: Origin) -> Source:
    def checked(location: str, by_id: bool) -> str:
        readable = Access(settings, principal).readable(located(settings, location) if by_id else location)
        return location if is_own(location) else recorded(settings, real(readable))

    location, peft, start = origin.checkpoint or origin.peft, origin.peft is not None, None
    by_id = bool(_CHECKPOINT_ID.fullmatch(location or ""))
    with database.transaction() as session:
        if origin.job:
            job = find_job(session, principal, origin.job)
            if job.files is None:
                raise ConflictError(f"Job {job.id} has no checkpoint: its status is {job.status}.")
            start = f"{job.request['output']}/checkpoint"
        if location and by_id:
            row = kept_checkpoint(session, principal, location)
            if row.format == "merged":
                raise InvalidRequestError(f"{row.id} is a merged model, not an adapter. Start a pool on it.")
            if origin.job:
                raise InvalidRequestError(f"{row.id} was not trained on a residual. Give it without the job.")
            if row.format == "peft" and origin.optimizer:
                raise InvalidRequestError(f"{row.id} is an export, which has no optimizer state.")
            location, peft = row.location, row.format == "peft"
    start = start and checked(start, True)
    if location is None:
        return Source(location=start, optimizer=origin.optimizer) if start else Source()
    return Source(location=checked(location, by_id), peft=peft, optimizer=origin.optimizer, start=start)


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
    saved = select(CheckpointRow.kept()).where(CheckpointRow.id == name, CheckpointRow.location == path)
    jobs = select(~JobRow.deleted).where(JobRow.place == folder)
    kept = session.scalars((saved if _CHECKPOINT_ID.fullmatch(name) else jobs).with_for_update(read=True)).all()
    if kept and not any(kept):
        raise NotFoundError(f"The weights at {path.removeprefix(STORE)} have been deleted.")
