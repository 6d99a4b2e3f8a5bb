"""What a principal can do with init jobs."""

from pissa_serve.actors.artifacts.store import ObjectStore, open_store
from pissa_serve.clients.errors import ConflictError, NotFoundError, TooManyRequestsError
from pissa_serve.clients.schemas.init import InitEstimate, InitRequest
from pissa_serve.clients.schemas.jobs import UNFINISHED, JobInfo, JobPage, JobStatus
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME
from pissa_serve.service.access import Access
from pissa_serve.service.jobs.planner import Planner
from pissa_serve.service.jobs.ray_jobs import RayJobs
from pissa_serve.service.principal import Principal
from pissa_serve.service.records.jobs import JobRecords, job_info
from pissa_serve.service.records.tables import JobRow, new_id
from pissa_serve.service.settings import Settings


class InitJobs:
    def __init__(self, settings: Settings, records: JobRecords, planner: Planner, ray_jobs: RayJobs) -> None:
        self._settings, self._records, self._planner, self._ray_jobs = settings, records, planner, ray_jobs

    def estimate(self, principal: Principal, request: InitRequest) -> InitEstimate:
        return self._planner.estimate(self._located(principal, request))

    def submit(self, principal: Principal, request: InitRequest, idempotency_key: str | None) -> JobInfo:
        job = self._records.with_key(principal.tenant, idempotency_key) or self._add(
            principal, request, idempotency_key
        )
        if InitRequest.model_validate(job.submitted) != request:
            raise ConflictError(f"This Idempotency-Key was used for another request, job {job.id}.")
        return job_info(job)

    def get(self, principal: Principal, job_id: str) -> JobInfo:
        return job_info(self._records.get(principal, job_id))

    def page(self, principal: Principal, status: JobStatus | None, limit: int, after: str | None) -> JobPage:
        return self._records.page(principal, status, limit, after)

    def log(self, principal: Principal, job_id: str) -> str:
        job = self._records.get(principal, job_id, with_log=True)
        return job.log + (self._ray_jobs.log(job) if job.status == "running" else "")

    def cancel(self, principal: Principal, job_id: str) -> JobInfo:
        while (job := self._records.get(principal, job_id)).status in UNFINISHED:
            if job.status == "queued":
                self._records.finish(job, "cancelled")
            elif self._records.change(job, cancel_requested=True):
                break
        return job_info(job)

    def artifact_with(self, principal: Principal, job_id: str, path: str) -> ObjectStore:
        """The job's artifact, if it has a file at this path that the principal may read."""
        job = self._records.get(principal, job_id)
        if job.files is None:
            raise ConflictError(f"Job {job.id} has no artifact: its status is {job.status}.")
        if path != MANIFEST_NAME and path not in job.files:
            raise NotFoundError(f"The artifact of job {job.id} has no file {path[:200]!r}.")
        store = open_store(job.request["output"])
        Access(self._settings, principal).readable(store.url(path))  # it may have been replaced by a link
        return store

    def _add(self, principal: Principal, submitted: InitRequest, idempotency_key: str | None) -> JobRow:
        if self._records.count_unfinished(principal.tenant) >= (limit := self._settings.max_unfinished_jobs):
            raise TooManyRequestsError(f"{principal.tenant} has {limit} unfinished jobs, the most that is allowed.")
        job_id = new_id("job")
        request = self._located(principal, submitted)
        if request.output is None:
            home = Access(self._settings, principal).home
            request = request.model_copy(update={"output": f"{home}/init-jobs/{job_id}"})
        row = JobRow(
            id=job_id,
            tenant=principal.tenant,
            idempotency_key=idempotency_key,
            submitted=submitted.model_dump(mode="json", exclude_unset=True),
            request=request.model_dump(mode="json", exclude_unset=True),
            ranks=self._planner.estimate(request).layout.ranks,
        )
        return self._records.add(row)

    def _located(self, principal: Principal, request: InitRequest) -> InitRequest:
        access = Access(self._settings, principal)
        output = request.output and access.writable(request.output)
        return request.model_copy(update={"model": access.model(request.model), "output": output})
