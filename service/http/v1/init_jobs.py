"""/v1/init-jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from pissa_serve.clients.schemas.init import InitEstimate, InitRequest
from pissa_serve.clients.schemas.jobs import JobInfo, JobPage, JobStatus
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME, Manifest
from pissa_serve.service.http.addresses import proxy_prefix
from pissa_serve.service.http.context import Caller, IdempotencyKey, Limit, Server
from pissa_serve.service.http.downloads import object_response

router = APIRouter(prefix="/init-jobs", tags=["init jobs"])


@router.post("", status_code=202)
def submit_init_job(
    request: InitRequest,
    caller: Caller,
    server: Server,
    http_request: Request,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> JobInfo:
    """Check a job and queue it. A repeat with the same Idempotency-Key gives the first job."""
    job = server.init_jobs.submit(caller, request, idempotency_key)
    response.headers["Location"] = f"{proxy_prefix(http_request.scope)}/v1/init-jobs/{job.id}"
    return job


@router.post("/dry-run")
def estimate_init_job(request: InitRequest, caller: Caller, server: Server) -> InitEstimate:
    """What the job would do, or why it would be refused."""
    return server.init_jobs.estimate(caller, request)


@router.get("")
def list_init_jobs(
    caller: Caller,
    server: Server,
    status: JobStatus | None = None,
    limit: Limit = 50,
    after: str | None = None,
) -> JobPage:
    return server.init_jobs.page(caller, status, limit, after)


@router.get("/{job_id}")
def get_init_job(job_id: str, caller: Caller, server: Server) -> JobInfo:
    return server.init_jobs.get(caller, job_id)


@router.delete("/{job_id}")
def delete_init_job(job_id: str, caller: Caller, server: Server) -> JobInfo:
    """Forget a finished job. Its files go too, if they are in the server's store and no other job points at them."""
    return server.init_jobs.delete(caller, job_id)


@router.get("/{job_id}/logs", response_class=PlainTextResponse)
def get_init_job_logs(job_id: str, caller: Caller, server: Server) -> str:
    return server.init_jobs.log(caller, job_id)


@router.post("/{job_id}/cancel")
def cancel_init_job(job_id: str, caller: Caller, server: Server) -> JobInfo:
    """A queued job is cancelled at once and a running one within seconds. A finished one stays as it is."""
    return server.init_jobs.cancel(caller, job_id)


@router.get("/{job_id}/manifest", response_model=Manifest)
def get_init_job_manifest(job_id: str, caller: Caller, server: Server) -> Response:
    artifact = server.init_jobs.artifact_with(caller, job_id, MANIFEST_NAME)
    return Response(artifact.read(MANIFEST_NAME), media_type="application/json")


@router.get("/{job_id}/files/{path:path}", response_class=StreamingResponse)
def download_init_job_file(
    job_id: str, path: str, caller: Caller, server: Server, span: Annotated[str, Header(alias="Range")] = ""
) -> Response:
    """A file that the manifest lists, or `manifest.json`. One byte range may be asked for."""
    return object_response(server.init_jobs.artifact_with(caller, job_id, path), path, span)
