"""A job's present attempt, as a Ray Job."""

import shlex
import sys
from typing import Literal

import ray
from ray.job_submission import JobSubmissionClient

from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.jobs.mailbox import Mailbox
from pissa_serve.service.records.tables import JobRow

MAX_LOG_CHARACTERS = 2**20


def attempt_id(job: JobRow) -> str:
    return f"{job.id}-{job.attempts}"


class RayJobs:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self.cluster = str(context.get_session_name())
        self._client = JobSubmissionClient(context.gcs_address)

    def submit(self, job: JobRow, request: InitRequest) -> None:
        """Ray refuses an id twice, so an attempt runs at most once, however many replicas submit it."""
        Mailbox(attempt_id(job)).request.put(request)
        # -P keeps the working folder, which may hold anything, off the import path.
        command = ["exec", sys.executable, "-P", "-m", "pissa_serve.service.commands.driver", attempt_id(job)]
        try:
            self._client.submit_job(entrypoint=shlex.join(command), submission_id=attempt_id(job))
        except RuntimeError:
            if self.state(job) == "unknown":
                raise

    def state(self, job: JobRow) -> Literal["unknown", "alive", "ended"]:
        try:
            return "ended" if self._client.get_job_status(attempt_id(job)).is_terminal() else "alive"
        except RuntimeError as error:
            if "status code 404" in str(error):
                return "unknown"
            raise

    def stop(self, job: JobRow) -> None:
        self._client.stop_job(attempt_id(job))

    def log(self, job: JobRow) -> str:
        """The end of the driver's output; empty before it starts and after its node is lost."""
        try:
            text = self._client.get_job_logs(attempt_id(job))
        except RuntimeError:
            return ""
        after_preamble = text.partition(f"driver {attempt_id(job)}\n")[2]
        return redact(after_preamble)[-MAX_LOG_CHARACTERS:]
