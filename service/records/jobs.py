"""Init jobs' records. Every change names the state it starts from, so that racing writers cannot undo each other."""

from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.exc import IntegrityError

from pissa_serve.clients.schemas.jobs import UNFINISHED, JobInfo, JobPage, JobStatus
from pissa_serve.service.principal import Principal
from pissa_serve.service.records.database import Database, find
from pissa_serve.service.records.tables import JobRow, now, visible


def job_info(row: JobRow) -> JobInfo:
    own = {name: getattr(row, name) for name in JobInfo.model_fields if hasattr(JobRow, name)}
    return JobInfo.model_validate(row.request | own)


class JobRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, row: JobRow) -> JobRow:
        """The new row, or the one that took its idempotency key in the meantime."""
        try:
            with self._database.transaction() as session:
                session.add(row)
                session.flush()
                session.refresh(row)
        except IntegrityError:
            if first := self.with_key(row.tenant, row.idempotency_key):
                return first
            raise
        return row

    def with_key(self, tenant: str, key: str | None) -> JobRow | None:
        if key is None:
            return None
        with self._database.transaction() as session:
            return session.scalar(select(JobRow).where(JobRow.tenant == tenant, JobRow.idempotency_key == key))

    def get(self, principal: Principal, job_id: str, *, with_log: bool = False) -> JobRow:
        with self._database.transaction() as session:
            row = find(session, JobRow, principal, job_id, "job")
            if with_log:
                session.refresh(row, [column.key for column in JobRow.__table__.columns])
            return row

    def page(self, principal: Principal, status: JobStatus | None, limit: int, after: str | None) -> JobPage:
        query = visible(JobRow, principal).order_by(JobRow.number.desc()).limit(limit + 1)
        if status:
            query = query.where(JobRow.status == status)
        if after:
            query = query.where(JobRow.number < self.get(principal, after).number)
        with self._database.transaction() as session:
            rows = session.scalars(query).all()
        return JobPage(jobs=tuple(map(job_info, rows[:limit])), next=rows[limit - 1].id if len(rows) > limit else None)

    def count_unfinished(self, tenant: str) -> int:
        with self._database.transaction() as session:
            query = select(func.count()).where(JobRow.tenant == tenant, JobRow.status.in_(UNFINISHED))
            return session.scalar(query) or 0

    def oldest(self, status: JobStatus, limit: int | None = None) -> list[JobRow]:
        with self._database.transaction() as session:
            query = select(JobRow).where(JobRow.status == status).order_by(JobRow.number).limit(limit)
            return list(session.scalars(query))

    def change(self, row: JobRow, *, add_log: str = "", **values: Any) -> bool:
        """Set values, unless the job has moved on from the status and attempt that `row` shows."""
        if add_log:
            values["log"] = JobRow.log + add_log
        unmoved = (JobRow.id == row.id, JobRow.status == row.status, JobRow.attempts == row.attempts)
        with self._database.transaction() as session:
            return session.connection().execute(update(JobRow).where(*unmoved).values(values)).rowcount == 1

    def finish(self, row: JobRow, status: JobStatus, **values: Any) -> bool:
        return self.change(row, status=status, progress=None, finished=now(), **values)
