"""Init jobs' records. Every change names the state it starts from, so that racing writers cannot undo each other."""

from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import NotFoundError, TooManyRequestsError
from pissa_serve.clients.schemas.jobs import UNFINISHED, JobInfo, JobPage, JobStatus
from pissa_serve.service.base.logs import about, logger
from pissa_serve.service.base.places import located, real, recorded
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import quotas, usage
from pissa_serve.service.records.database import Database, find, newest_first
from pissa_serve.service.records.tables import JobRow, now, visible
from pissa_serve.service.records.tenants import settings_of

PLACES_LOCK = "init jobs"
"""Held to hand a destination to an attempt or to a cleaner."""
SETTLE = timedelta(seconds=2)
"""The ranks of a dead driver outlive it by a moment."""


def job_request(settings: Settings, row: JobRow) -> dict[str, Any]:
    """With its model and output where they are now."""
    return row.request | {name: located(settings, row.request[name]) for name in ("model", "output")}


def job_info(settings: Settings, row: JobRow) -> JobInfo:
    own = {name: getattr(row, name) for name in JobInfo.model_fields if hasattr(JobRow, name)}
    request = job_request(settings, row)
    return JobInfo.model_validate(request | own | {"settings": request})


def find_job(session: Session, principal: Principal, job_id: str, *, shared: bool = False) -> JobRow:
    if (row := find(session, JobRow, principal, job_id, "job", shared=shared)).deleted:
        raise NotFoundError(f"There is no job {job_id!r}.")
    return row


def charge(session: Session, row: JobRow, size: int) -> None:
    """Count the bytes at the job's destination against this job, and so no longer against earlier ones."""
    ended_there = JobRow.place == row.place, JobRow.tenant == row.tenant, JobRow.status.not_in(UNFINISHED)
    session.execute(update(JobRow).where(*ended_there).values(size=0))
    session.execute(update(JobRow).where(JobRow.id == row.id).values(size=size))


class JobRecords:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings, self.database = settings, database

    def add(self, row: JobRow) -> JobRow:
        """The new row, or the one that took its idempotency key in the meantime. Its `size` is reserved."""
        row.place = recorded(self.settings, real(row.place))
        row.request = row.request | {name: recorded(self.settings, row.request[name]) for name in ("model", "output")}
        with self.database.locked(row.tenant) as session:
            if first := _with_key(session, row.tenant, row.idempotency_key):
                return first
            self._check_count(session, row.tenant)
            row.size = self._room_for(session, row.tenant, row.place, row.size)
            session.add(row)
            session.flush()
            session.refresh(row)
        return row

    def check_count(self, tenant: str) -> None:
        with self.database.transaction() as session:
            self._check_count(session, tenant)

    def check_room(self, tenant: str, place: str, size: int) -> None:
        with self.database.transaction() as session:
            self._room_for(session, tenant, recorded(self.settings, real(place)), size)

    def with_key(self, tenant: str, key: str | None) -> JobRow | None:
        with self.database.transaction() as session:
            return _with_key(session, tenant, key)

    def get(self, principal: Principal, job_id: str, *, with_log: bool = False, shared: bool = False) -> JobRow:
        with self.database.transaction() as session:
            row = find_job(session, principal, job_id, shared=shared)
            if with_log:
                session.refresh(row, [column.key for column in JobRow.__table__.columns])
            return row

    def page(self, principal: Principal, status: JobStatus | None, limit: int, after: str | None) -> JobPage:
        query = visible(JobRow, principal).where(~JobRow.deleted)
        if status:
            query = query.where(JobRow.status == status)
        with self.database.transaction() as session:
            rows, following = newest_first(session, JobRow, query, limit, after)
        return JobPage(jobs=tuple(job_info(self.settings, row) for row in rows), next=following)

    def running(self) -> list[JobRow]:
        with self.database.transaction() as session:
            return list(session.scalars(select(JobRow).where(JobRow.status == "running").order_by(JobRow.number)))

    def change(self, row: JobRow, **values: Any) -> bool:
        """Set values, unless the job has moved on from the status and attempt that `row` shows."""
        with self.database.transaction() as session:
            return change(session, row, **values)

    def succeed(self, row: JobRow, files: dict[str, int], size: int, log: str, created: datetime | None = None) -> None:
        """It ends no earlier than its manifest was `created`, even if the clock of the ranks' node is ahead."""
        ending = _ending("succeeded") | {"finished": max(now(), created or now())}
        with self.database.transaction() as session:
            if change(session, row, **ending, files=files, due=None, add_log=log):
                charge(session, row, size)

    def abandon(self, row: JobRow, status: JobStatus, **values: Any) -> bool:
        """End it without an artifact. If it ever ran, its bytes stay reserved until a cleaner has counted them."""
        remains = {"due": now() + SETTLE} if row.attempts else {"size": 0}
        return self.change(row, **_ending(status), **remains, **values)

    def _check_count(self, session: Session, tenant: str) -> None:
        count = session.scalar(select(func.count()).where(JobRow.tenant == tenant, JobRow.status.in_(UNFINISHED)))
        if (count or 0) >= (limit := settings_of(session, self.settings, tenant).max_unfinished_jobs):
            raise TooManyRequestsError(f"{tenant} has {limit} unfinished jobs, the most that is allowed.")

    def _room_for(self, session: Session, tenant: str, place: str, size: int) -> int:
        """What the job would add to the bytes that earlier ones have left at its destination."""
        ended_there = JobRow.tenant == tenant, JobRow.place == place, JobRow.status.not_in(UNFINISHED)
        if adding := max(0, size - int(session.scalar(select(func.sum(JobRow.size)).where(*ended_there)) or 0)):
            quotas.check_storage(session, self.settings, tenant, adding)
        return adding


def change(session: Session, row: JobRow, *, add_log: str = "", **values: Any) -> bool:
    if add_log:
        values["log"] = JobRow.log + add_log.replace("\0", "")  # which PostgreSQL cannot store
    unmoved = (JobRow.id == row.id, JobRow.status == row.status, JobRow.attempts == row.attempts)
    changed = session.connection().execute(update(JobRow).where(*unmoved).values(values)).rowcount == 1
    if changed and (status := values.get("status")):
        with about(tenant=row.tenant, job=row.id):
            logger.info("The job's status is %s.", status)
        if row.status == "running" and row.started:
            seconds = max(0, (now() - row.started).total_seconds())
            usage.add(session, row.tenant, "", {"jobs": int(status != "queued"), "job_seconds": seconds})
    return changed


def _with_key(session: Session, tenant: str, key: str | None) -> JobRow | None:
    if key is None:
        return None
    return session.scalar(select(JobRow).where(JobRow.tenant == tenant, JobRow.idempotency_key == key))


def _ending(status: JobStatus) -> dict[str, Any]:
    return {"status": status, "progress": None, "finished": now()}
