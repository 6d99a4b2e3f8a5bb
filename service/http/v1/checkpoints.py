"""/v1/checkpoints."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Header, Response
from fastapi.responses import StreamingResponse

from pissa_serve.clients.schemas.base import Name, Page
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo, Format
from pissa_serve.service.http.context import Caller, Limit, Server
from pissa_serve.service.http.downloads import object_response

router = APIRouter(prefix="/checkpoints", tags=["checkpoints"])


@router.get("")
def list_checkpoints(
    caller: Caller,
    server: Server,
    adapter: Name | None = None,
    name: Name | None = None,
    format: Format | None = None,
    limit: Limit = 50,
    after: str | None = None,
) -> Page[CheckpointInfo]:
    return server.checkpoints.page(caller, limit, after, adapter=adapter, name=name, format=format)


@router.get("/{checkpoint_id}")
def get_checkpoint(checkpoint_id: str, caller: Caller, server: Server) -> CheckpointInfo:
    return server.checkpoints.get(caller, unquote(checkpoint_id))


@router.delete("/{checkpoint_id}")
def delete_checkpoint(checkpoint_id: str, caller: Caller, server: Server) -> CheckpointInfo:
    return server.checkpoints.delete(caller, unquote(checkpoint_id))


@router.get("/{checkpoint_id}/files/{path:path}", response_class=StreamingResponse)
def download_checkpoint_file(
    checkpoint_id: str, path: str, caller: Caller, server: Server, span: Annotated[str, Header(alias="Range")] = ""
) -> Response:
    """One of the checkpoint's `files`. One byte range may be asked for."""
    return object_response(server.checkpoints.store_with(caller, unquote(checkpoint_id), path), path, span)
