"""/v1/uploads."""

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.schemas.uploads import UploadInfo, UploadName, UploadRequest
from pissa_serve.service.http.context import Caller, Server

router = APIRouter(prefix="/uploads", tags=["uploads"])
_RAW = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}}


@router.post("")
def begin_upload(request: UploadRequest, caller: Caller, server: Server) -> UploadInfo:
    """Announce a PEFT adapter's files. The same files again give the same upload, with the pieces that it lacks."""
    return server.uploads.begin(caller, request)


@router.put("/{upload_id}/files/{name}/{number}", status_code=204, openapi_extra=_RAW)
async def put_piece(
    upload_id: str, name: UploadName, number: int, request: Request, caller: Caller, server: Server
) -> None:
    await run_in_threadpool(server.uploads.put, caller, upload_id, name, number, await request.body())


@router.post("/{upload_id}/finish")
def finish_upload(upload_id: str, caller: Caller, server: Server) -> UploadInfo:
    """Join the pieces and check the hashes."""
    return server.uploads.finish(caller, upload_id)


@router.delete("/{upload_id}", status_code=204)
def delete_upload(upload_id: str, caller: Caller, server: Server) -> None:
    server.uploads.delete(caller, upload_id)
