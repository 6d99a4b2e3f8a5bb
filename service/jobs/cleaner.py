"""Clears up after jobs that failed, were cancelled or have been deleted.

A cleaner holds a destination by putting its record's `due` in the future. If the cleaner dies, that time comes.
"""

from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from pissa_serve.actors.pissa.claim import WORK, check_unclaimed
from pissa_serve.actors.pissa.destination import read_manifest
from pissa_serve.actors.pissa.workspace import Workspace
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ArtifactError, ConflictError, PissaError
from pissa_serve.clients.schemas.jobs import UNFINISHED
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME
from pissa_serve.service.base.logs import logger
from pissa_serve.service.base.places import is_own, located, real, recorded, within
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.store_marker import check_present
from pissa_serve.service.records.holds import read_holds
from pissa_serve.service.records.jobs import PLACES_LOCK, JobRecords, charge, find_job
from pissa_serve.service.records.tables import JobRow, now

HOLD = timedelta(minutes=5)
PAUSE = timedelta(seconds=30)
HELD_PAUSE = timedelta(seconds=5)
GIVE_UP = timedelta(days=1)
"""For a destination outside the server's store, which may be gone for good."""


class Cleaner:
    def __init__(self, records: JobRecords) -> None:
        self._settings, self._database = records.settings, records.database

    def delete(self, principal: Principal, job_id: str) -> JobRow:
        """The job is gone for users at once. If its files cannot be removed now, a later sweep does it."""
        with self._database.locked(PLACES_LOCK) as session:
            job = find_job(session, principal, job_id)
            if job.status in UNFINISHED:
                raise ConflictError(f"Job {job.id} is {job.status}. Cancel it, and delete it once it has stopped.")
            sources = session.scalars(select(JobRow.request).where(JobRow.status.in_(UNFINISHED)))
            models = (recorded(self._settings, real(each["model"])) for each in sources)
            if is_own(job.place) and any(within(model, job.place) for model in models):
                raise ConflictError(f"An unfinished job reads its model from the artifact of job {job.id}.")
            job.deleted, job.idempotency_key, job.due = True, None, job.due or now()
            held = _hold(session, job)
        if held:
            self._clean(job, held)
        return job

    def sweep(self) -> None:
        """Several replicas may do this at once."""
        due = select(JobRow).where(JobRow.due <= now(), JobRow.status.not_in(UNFINISHED))
        with self._database.transaction() as session:
            ids = [job.id for job in session.scalars(due.order_by(JobRow.due))]
        for job_id in ids:
            with self._database.locked(PLACES_LOCK) as session:
                job = session.scalar(due.where(JobRow.id == job_id))
                held = _hold(session, job) if job else []
            if job and held:
                self._clean(job, held)

    def _clean(self, job: JobRow, held: list[JobRow]) -> None:
        """A deleted job's record stays, with its bytes, for as long as another job's points at the same files."""
        ours, store, size = is_own(job.place), open_store(located(self._settings, job.place)), None
        removing = ours and all(row.deleted for row in held)
        with self._database.transaction() as session:
            if removing and read_holds(session, self._settings).cover(job.place):
                session.execute(update(JobRow).where(JobRow.id == job.id).values(due=now() + HELD_PAUSE))
                return
        try:
            if ours:
                check_present(self._settings)
            if removing:
                _remove(store, {key for row in held for key in row.files or ()})
            elif job.files is None and job.attempts:
                size = _tidy(store)
        except PissaError as error:
            logger.error("Clearing up after job %s failed: %s", job.id, error)
            if ours or now() - (job.finished or job.created) < GIVE_UP:
                with self._database.transaction() as session:
                    session.execute(update(JobRow).where(JobRow.id == job.id).values(due=now() + PAUSE))
                return
        with self._database.locked(PLACES_LOCK) as session:
            if removing or (job.deleted and not ours):
                session.execute(delete(JobRow).where(JobRow.id.in_([row.id for row in held] if ours else [job.id])))
            elif row := session.scalar(select(JobRow).where(JobRow.id == job.id)):
                row.due = None if row.deleted == job.deleted else now()
                if ours and size is not None:
                    charge(session, row, size)


def _hold(session: Session, job: JobRow) -> list[JobRow]:
    """Every record of the job's destination; or none, if an unfinished job or another cleaner has it."""
    rows = list(session.scalars(select(JobRow).where(JobRow.place == job.place)))
    if any(row.status in UNFINISHED or (row.due and row.due > now()) for row in rows):
        return []
    job.due = now() + HOLD
    return rows


def _tidy(store: ObjectStore) -> int:
    """Remove half-written files and open uploads. Gives the bytes that stay, for a rerun to use."""
    check_unclaimed(store)
    workspace = Workspace(store)
    if not (keys := _published(store)) and workspace.receipted():
        workspace.drop_unreceipted()
        keys = workspace.receipted()
    else:
        if not keys:
            workspace.clear()
        store.at(WORK).clear()
    return sum(info.size for info in store.list() if info.key in keys)


def _remove(store: ObjectStore, keys: set[str]) -> None:
    """File by file, since other things may since have been put below the destination."""
    check_unclaimed(store)
    if keys := keys | _published(store):
        store.delete(MANIFEST_NAME)  # first, so that it never vouches for files that are gone
    for key in keys:
        store.delete(key)
    Workspace(store).clear()
    store.at(WORK).clear()
    if not store.remote:
        with suppress(OSError):
            Path(store.location).rmdir()


def _published(store: ObjectStore) -> set[str]:
    with suppress(ArtifactError):
        return set(manifest.files) if (manifest := read_manifest(store)) else set()
    return set()
