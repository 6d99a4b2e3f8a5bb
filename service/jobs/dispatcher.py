"""Starts queued jobs, and records what becomes of the running ones.

It keeps nothing in memory: each pass compares the records with Ray. So a restart at any point loses nothing, and every
API replica can run one.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from pissa_serve.actors.launch.reservation import available_ranks
from pissa_serve.clients.errors import JobCancelledError, PissaError, RankError, StorageError, UnavailableError
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.base.background import logged, repeating
from pissa_serve.service.base.places import is_own
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.store_marker import check_present
from pissa_serve.service.jobs.cleaner import Cleaner
from pissa_serve.service.jobs.mailbox import Mailbox, Outcome
from pissa_serve.service.jobs.ray_jobs import RayJobs, attempt_id
from pissa_serve.service.jobs.turns import start_next
from pissa_serve.service.records.jobs import JobRecords, job_request
from pissa_serve.service.records.tables import JobRow, now

PASS_SECONDS = 0.25
SWEEP_SECONDS = 1.0
SUBMIT_SECONDS = 300
"""How long Ray may keep refusing a job before the attempt is failed."""
MAX_PAUSE_SECONDS = 60
PASSING = (RankError, StorageError, UnavailableError)
"""What another attempt may not meet. Their kinds, such as RankMemoryError, are not meant."""


class Dispatcher:
    def __init__(self, records: JobRecords, ray_jobs: RayJobs) -> None:
        self._records, self._ray_jobs, self._settings = records, ray_jobs, records.settings

    @contextmanager
    def running(self) -> Iterator[None]:
        """The cleaner has a thread of its own, so that a stalled store holds up no job."""
        with (
            repeating("dispatcher", PASS_SECONDS, self._pass),
            repeating("jobs' cleaner", SWEEP_SECONDS, Cleaner(self._records).sweep),
        ):
            yield

    def _pass(self) -> None:
        for job in self._records.running():
            with logged("dispatcher"):
                self._follow(job)
        start_next(self._records, self._ray_jobs.cluster, self._capacity)

    def _capacity(self) -> int:
        """Asked only when a job is waiting. While the store is missing, none starts."""
        check_present(self._settings)
        return available_ranks()

    def _follow(self, job: JobRow) -> None:
        if job.cluster != self._ray_jobs.cluster:
            self._lose(job, RankError("The server stopped without warning."))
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
        """A cancelled job too, to be stopped on the next pass: another replica may be submitting it just now."""
        if job.started and (now() - job.started).total_seconds() > SUBMIT_SECONDS:
            self._lose(job, UnavailableError("Ray did not accept the job. The server's log says why."))
        else:
            self._ray_jobs.submit(job, InitRequest.model_validate(job_request(self._settings, job)))

    def _conclude(self, job: JobRow, outcome: Outcome | None) -> None:
        log = self._ray_jobs.log(job)
        if outcome and outcome.files is not None:  # a cancel that comes after the manifest is too late
            _succeed(self._records, job, outcome.files, outcome.created, log)
        elif outcome and outcome.error:
            self._lose(job, outcome.error.as_error(), log)
        else:
            self._lose(job, RankError("The job's driver died: it crashed, was killed or ran out of memory."), log)

    def _lose(self, job: JobRow, error: PissaError, log: str = "") -> None:
        """The attempt has ended without an artifact."""
        failures, message = job.failures + 1, redact(str(error))
        if job.cancel_requested:
            self._records.abandon(job, "cancelled", add_log=log)
        elif isinstance(error, JobCancelledError):  # SIGTERM, as when a node or the whole service is shut down
            self._records.change(job, status="queued", progress=None, add_log=log + _interrupted(job))
        elif type(error) in PASSING and failures < self._settings.max_job_attempts:
            log += f"Attempt {job.attempts} failed, and another will follow: {message}\n"
            due = now() + timedelta(seconds=min(2**job.failures, MAX_PAUSE_SECONDS))
            self._records.change(job, status="queued", progress=None, failures=failures, due=due, add_log=log)
        else:
            message += f" The job has failed in {failures} attempts." * (failures > 1)
            problem = Problem(code=error.code, message=message).model_dump()
            self._records.abandon(job, "failed", failures=failures, error=problem, add_log=log)


def drain(records: JobRecords) -> None:
    """Once no dispatcher runs: queue the running jobs again at no cost to them, and let their drivers tidy up."""
    # The records come first, since Ray may have been sent the same signal.
    jobs = [job for job in records.running() if records.change(job, status="queued", progress=None)]
    if not jobs:
        return
    with logged("next start"):
        ray_jobs, deadline = RayJobs(), time.monotonic() + records.settings.drain_seconds
        for job in jobs:
            if ray_jobs.state(job) == "alive":
                ray_jobs.stop(job)
        for job in jobs:
            while ray_jobs.state(job) == "alive" and time.monotonic() < deadline:
                time.sleep(0.1)
            job.status, mailbox, log = "queued", Mailbox(attempt_id(job)), ray_jobs.log(job)
            if (outcome := mailbox.outcome.get()) and outcome.files is not None:
                _succeed(records, job, outcome.files, outcome.created, log)
            elif job.cancel_requested:
                records.abandon(job, "cancelled", add_log=log)
            else:
                records.change(job, add_log=log + _interrupted(job))
            mailbox.clear()


def _succeed(records: JobRecords, job: JobRow, files: dict[str, int], created: datetime | None, log: str) -> None:
    records.succeed(job, files, sum(files.values()) if is_own(job.place) else 0, log, created)


def _interrupted(job: JobRow) -> str:
    return f"Attempt {job.attempts} was interrupted by a shutdown, and does not count.\n"
