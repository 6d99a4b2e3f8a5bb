"""A handle on one init job."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from pissa_serve.clients.errors import JobCancelledError, UnavailableError, WaitTimeoutError
from pissa_serve.clients.schemas.jobs import UNFINISHED, JobInfo
from pissa_serve.clients.schemas.manifest import Manifest
from pissa_serve.clients.sdk.download import download_artifact
from pissa_serve.clients.sdk.exchange import ask, segment, send
from pissa_serve.clients.sdk.flows import Connected, Flow, Transport, operation

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 300.0
"""How long `wait` bears with a server that has stopped answering, as during a restart."""


class InitJob(Connected[Transport]):
    """Its methods block or are awaited, as those of the client that gave it out."""

    def __init__(self, transport: Transport, job_id: str) -> None:
        super().__init__(transport)
        self.id = job_id
        self._path = f"/v1/init-jobs/{segment(job_id)}"

    def __repr__(self) -> str:
        return f"InitJob({self.id!r})"

    @operation
    def info(self) -> Flow[JobInfo]:
        """The job's present status and progress."""
        return ask(self._transport, JobInfo, "GET", self._path)

    @operation
    def wait(
        self, timeout: float | None = None, *, on_update: Callable[[JobInfo], None] | None = None
    ) -> Flow[JobInfo]:
        """Return once the job has succeeded, or raise the error that ended it."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        heard = -math.inf
        while True:
            try:
                job = yield from ask(self._transport, JobInfo, "GET", self._path)
            except UnavailableError:
                if time.monotonic() > min(deadline, heard + OUTAGE_SECONDS):
                    raise
            else:
                heard = time.monotonic()
                if on_update:
                    on_update(job)
                if job.status not in UNFINISHED:
                    break
                if heard >= deadline:
                    raise WaitTimeoutError(f"Job {self.id} is still {job.status} after {timeout:g} s.")
            yield max(0.0, min(POLL_SECONDS, deadline - time.monotonic()))
        if job.error:
            raise job.error.as_error()
        if job.status == "cancelled":
            raise JobCancelledError(f"Job {self.id} was cancelled.")
        return job

    @operation
    def logs(self) -> Flow[str]:
        """What the job has logged so far."""
        return (yield from send(self._transport, "GET", f"{self._path}/logs")).text

    @operation
    def cancel(self) -> Flow[JobInfo]:
        """Ask the job to stop. A running one takes a moment; a finished one stays as it is."""
        return ask(self._transport, JobInfo, "POST", f"{self._path}/cancel")

    @operation
    def delete(self) -> Flow[JobInfo]:
        """Forget a finished job. Its files go too, if they are in the server's store and no other job shares them."""
        return ask(self._transport, JobInfo, "DELETE", self._path)

    @operation
    def manifest(self) -> Flow[Manifest]:
        """The manifest of a job that has succeeded."""
        return ask(self._transport, Manifest, "GET", f"{self._path}/manifest")

    @operation
    def download(self, folder: str | os.PathLike[str]) -> Flow[Path]:
        """Copy the whole artifact into a folder, checking every hash. Files that are already there are kept."""
        return download_artifact(self._transport, f"{self._path}/files", Path(folder).expanduser())
