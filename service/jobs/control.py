"""What a principal can do with init jobs."""

from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ConflictError, NotFoundError
from pissa_serve.clients.schemas.init import InitEstimate, InitRequest
from pissa_serve.clients.schemas.jobs import UNFINISHED, JobInfo, JobPage, JobStatus
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME
from pissa_serve.service.base.access import Access
from pissa_serve.service.base.places import is_own, real, recorded
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.jobs.artifacts import check_artifact
from pissa_serve.service.jobs.cleaner import Cleaner
from pissa_serve.service.jobs.planner import Planner
from pissa_serve.service.jobs.ray_jobs import RayJobs
from pissa_serve.service.records.jobs import JobRecords, job_info, job_request
from pissa_serve.service.records.tables import JobRow, new_id


class InitJobs:
    def __init__(self, settings: Settings, records: JobRecords, planner: Planner, ray_jobs: RayJobs) -> None:
        self._settings, self._records, self._planner, self._ray_jobs = settings, records, planner, ray_jobs

    def estimate(self, principal: Principal, request: InitRequest) -> InitEstimate:
        request = self._located(principal, request, new_id("job"))
        estimate = self._planner.estimate(request)
        self._records.check_room(principal.tenant, *self._footprint(request, estimate))
        return estimate

    def submit(self, principal: Principal, request: InitRequest, idempotency_key: str | None) -> JobInfo:
        job = self._records.with_key(principal.tenant, idempotency_key) or self._add(
            principal, request, idempotency_key
        )
        if InitRequest.model_validate(job.submitted) != request:
            raise ConflictError(f"This Idempotency-Key was used for another request, job {job.id}.")
        return job_info(self._settings, job)

    def get(self, principal: Principal, job_id: str) -> JobInfo:
        return job_info(self._settings, self._records.get(principal, job_id, shared=True))

    def page(self, principal: Principal, status: JobStatus | None, limit: int, after: str | None) -> JobPage:
        return self._records.page(principal, status, limit, after)

    def log(self, principal: Principal, job_id: str) -> str:
        job = self._records.get(principal, job_id, with_log=True)
        return job.log + (self._ray_jobs.log(job) if job.status == "running" else "")

    def cancel(self, principal: Principal, job_id: str) -> JobInfo:
        while (job := self._records.get(principal, job_id)).status in UNFINISHED:
            if job.status == "queued":
                self._records.abandon(job, "cancelled")
            elif self._records.change(job, cancel_requested=True):
                break
        return job_info(self._settings, job)

    def delete(self, principal: Principal, job_id: str) -> JobInfo:
        return job_info(self._settings, Cleaner(self._records).delete(principal, job_id))

    def artifact_with(self, principal: Principal, job_id: str, path: str) -> ObjectStore:
        """The job's artifact, if it has a file at this path that the principal may read."""
        job = self._records.get(principal, job_id, shared=True)
        if job.files is None:
            raise ConflictError(f"Job {job.id} has no artifact: its status is {job.status}.")
        if path != MANIFEST_NAME and path not in job.files:
            raise NotFoundError(f"The artifact of job {job.id} has no file {path[:200]!r}.")
        store = open_store(job_request(self._settings, job)["output"])
        # It may have been replaced by a link.
        Access(self._settings, principal).readable_part(store.url(path), job.tenant, job.place)
        check_artifact(job, store)
        return store

    def _add(self, principal: Principal, submitted: InitRequest, idempotency_key: str | None) -> JobRow:
        self._records.check_count(principal.tenant)  # before the slow part; adding checks again
        job_id = new_id("job")
        request = self._located(principal, submitted, job_id)
        estimate = self._planner.estimate(request)
        place, size = self._footprint(request, estimate)
        row = JobRow(
            id=job_id,
            tenant=principal.tenant,
            idempotency_key=idempotency_key,
            submitted=submitted.model_dump(mode="json", exclude_unset=True),
            request=request.model_dump(mode="json", exclude_unset=True),
            place=place,
            ranks=estimate.layout.ranks,
            size=size,
        )
        return self._records.add(row)

    def _located(self, principal: Principal, request: InitRequest, job_id: str) -> InitRequest:
        access = Access(self._settings, principal)
        output = access.writable(request.output) if request.output else f"{access.home}/init-jobs/{job_id}"
        return request.model_copy(update={"model": access.model(request.model), "output": output})

    def _footprint(self, request: InitRequest, estimate: InitEstimate) -> tuple[str, int]:
        """Where the job writes, and how many of those bytes count towards the quota."""
        place = real(request.output or "")
        return place, estimate.bytes_to_write if is_own(recorded(self._settings, place)) else 0
