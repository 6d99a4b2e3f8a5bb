"""/v1/futures."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from pissa_serve.clients.schemas.adapters import AdapterInfo
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo
from pissa_serve.clients.schemas.futures import MAX_WAIT_SECONDS, Receipt
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.clients.schemas.training import PassResult, StepResult
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.records.views import receipt

router = APIRouter(prefix="/futures", tags=["futures"])


class Future(Receipt):
    result: PassResult | StepResult | SampleResult | CheckpointInfo | AdapterInfo | None


@router.get("/{future_id}", response_model=Future)
async def get_future(
    future_id: str,
    caller: Caller,
    server: Server,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the outcome.")] = 0,
) -> Response:
    row = await server.futures.wait(caller, future_id, wait)
    # The result is stored as JSON and can be large, so it is passed on unparsed.
    body = b'%b,"result":%b}' % (receipt(row).model_dump_json().encode()[:-1], row.result or b"null")
    return Response(body, media_type="application/json")
