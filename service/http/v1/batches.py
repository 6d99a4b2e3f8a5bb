"""/v1/batches: the parts of a batch that is too large for one body."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.schemas.columns import MAX_PARTS, BatchName, Columns
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.v1 import wire

router = APIRouter(prefix="/batches", tags=["batches"])


@router.put("/{batch}/parts/{number}", status_code=204, openapi_extra=wire.binary_body(Columns))
async def put_part(
    batch: BatchName, number: Annotated[int, Path(ge=0, lt=MAX_PARTS)], request: Request, caller: Caller, server: Server
) -> None:
    """Upload or replace a part. A pass whose `parts` names the batch joins them into one request."""
    part = wire.read_msgpack(Columns, await request.body())
    await run_in_threadpool(server.batches.put, caller, batch, number, part)


@router.delete("/{batch}", status_code=204)
def drop_batch(batch: BatchName, caller: Caller, server: Server) -> None:
    """Drop the parts that no pass has named, and free their room."""
    server.batches.drop(caller, batch)
