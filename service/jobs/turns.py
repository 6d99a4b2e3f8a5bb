"""Which queued job starts next. Tenants take turns, and each one's jobs start in the order of submission."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from pissa_serve.service.records.jobs import PLACES_LOCK, JobRecords, change
from pissa_serve.service.records.tables import JobRow, now


def start_next(records: JobRecords, cluster: str, capacity: Callable[[], int]) -> bool:
    """Mark the next job as running, if there is room for it. Several replicas may do this at once."""
    limit = records.settings.max_running_jobs
    with records.database.transaction() as session:  # most passes find nothing, and need no lock to see that
        if not (heads := _heads(session)) or not _next(session, heads, limit, ranks := capacity()):
            return False
    with records.database.locked(PLACES_LOCK) as session:
        if (job := _next(session, _heads(session), limit, ranks)) is None:
            return False
        attempt: dict[str, Any] = {"attempts": job.attempts + 1, "cluster": cluster, "started": now(), "due": None}
        return change(session, job, status="running", progress={"stage": "planning"}, **attempt)


def _heads(session: Session) -> list[JobRow]:
    firsts = select(func.min(JobRow.number)).where(JobRow.status == "queued").group_by(JobRow.tenant)
    return list(session.scalars(select(JobRow).where(JobRow.number.in_(firsts)).order_by(JobRow.number)))


def _next(session: Session, heads: list[JobRow], limit: int, capacity: int) -> JobRow | None:
    """Nothing overtakes the job whose turn it is, so small jobs cannot starve a large one.

    One that is larger than the capacity runs alone, and two never write to one place at once.
    """
    running = session.scalars(select(JobRow).where(JobRow.status == "running")).all()
    busy = {job.place for job in running} | set(session.scalars(select(JobRow.place).where(JobRow.due > now())))
    tenants = [job.tenant for job in running]

    def need(job: JobRow) -> tuple[int, datetime]:
        served = select(func.max(JobRow.finished)).where(JobRow.tenant == job.tenant, JobRow.attempts > 0)
        return tenants.count(job.tenant), max(job.created, session.scalar(served) or job.created)

    ready = [job for job in heads if job.place not in busy and tenants.count(job.tenant) < limit]
    job = min(ready, key=need, default=None)
    return job if job and (not running or job.ranks + sum(other.ranks for other in running) <= capacity) else None
