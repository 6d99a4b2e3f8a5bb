"""Starts queued jobs in order, and records what becomes of the running ones.

It keeps nothing in memory: each pass compares the records with Ray, so a restart at any point loses nothing.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from pissa_serve.actors.rank_group import available_ranks
from pissa_serve.clients.errors import PissaError, RankError, UnavailableError
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.background import logged, repeating
from pissa_serve.service.jobs.mailbox import Mailbox, Outcome
from pissa_serve.service.jobs.ray_jobs import RayJobs, attempt_id
from pissa_serve.service.records.jobs import JobRecords
from pissa_serve.service.records.tables import JobRow, now
from pissa_serve.service.redaction import redact

PASS_SECONDS = 0.25
SUBMIT_SECONDS = 300
"""How long Ray may keep refusing a job before it is failed."""


def may_start(job: JobRow, running: Sequence[JobRow], capacity: int) -> bool:
    """A job that is larger than the cluster's capacity runs alone, and two never write to one place at once."""
    if any(other.request["output"] == job.request["output"] for other in running):
        return False
    return not running or job.ranks + sum(other.ranks for other in running) <= capacity


class Dispatcher:
    def __init__(self, records: JobRecords, ray_jobs: RayJobs, max_attempts: int) -> None:
        self._records, self._ray_jobs, self._max_attempts = records, ray_jobs, max_attempts

    def running(self) -> AbstractContextManager[None]:
        return repeating("dispatcher", PASS_SECONDS, self._pass)

    def _pass(self) -> None:
        for job in self._records.oldest("running"):
            with logged("dispatcher"):
                self._follow(job)
        self._start_next()

    def _start_next(self) -> None:
        """Only the oldest may start, so that small jobs cannot starve a large one."""
        for job in self._records.oldest("queued", limit=1):
            if job.cancel_requested:
                self._records.finish(job, "cancelled")
            elif may_start(job, self._records.oldest("running"), available_ranks()):
                self._records.change(
                    job,
                    status="running",
                    attempts=job.attempts + 1,
                    cluster=self._ray_jobs.cluster,
                    progress={"stage": "planning"},
                    started=now(),
                )

    def _follow(self, job: JobRow) -> None:
        if job.cluster != self._ray_jobs.cluster:
            self._take_up(job)
            return
        mailbox = Mailbox(attempt_id(job))
        state = self._ray_jobs.state(job)  # before the outcome, which a driver writes before it ends
        if (outcome := mailbox.outcome.get()) or state == "ended":
            self._conclude(job, outcome)
            mailbox.clear()
        elif state == "unknown":
            self._submit(job)
        elif job.cancel_requested:
            self._ray_jobs.stop(job)
        elif (progress := mailbox.progress.get()) and progress.model_dump() != job.progress:
            self._records.change(job, progress=progress.model_dump())

    def _submit(self, job: JobRow) -> None:
        if job.cancel_requested:
            self._records.finish(job, "cancelled")
        elif job.started and (now() - job.started).total_seconds() > SUBMIT_SECONDS:
            self._fail(job, UnavailableError("Ray did not accept the job. The server's log says why."))
        else:
            self._ray_jobs.submit(job)

    def _take_up(self, job: JobRow) -> None:
        """The job's Ray is gone."""
        note = f"The server stopped during attempt {job.attempts}.\n"
        if job.cancel_requested:
            self._records.finish(job, "cancelled", add_log=note)
        elif job.attempts < self._max_attempts:
            self._records.change(job, status="queued", progress=None, add_log=note)
        else:
            self._fail(job, RankError(f"The server stopped during each of the job's {job.attempts} attempts."), note)

    def _conclude(self, job: JobRow, outcome: Outcome | None) -> None:
        log = self._ray_jobs.log(job)
        if outcome and outcome.files is not None:  # a cancel that comes after the manifest is too late
            self._records.finish(job, "succeeded", files=outcome.files, add_log=log)
        elif job.cancel_requested:
            self._records.finish(job, "cancelled", add_log=log)
        elif outcome and outcome.error:
            self._fail(job, outcome.error.as_error(), log)
        else:
            self._fail(job, RankError("The job's driver died: it crashed, was killed or ran out of memory."), log)

    def _fail(self, job: JobRow, error: PissaError, log: str = "") -> None:
        problem = Problem(code=error.code, message=redact(str(error)))
        self._records.finish(job, "failed", error=problem.model_dump(), add_log=log)
