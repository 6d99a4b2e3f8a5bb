"""/v1/futures."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from pissa_serve.clients.schemas.adapters import AdapterInfo
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo
from pissa_serve.clients.schemas.futures import MAX_WAIT_SECONDS, Receipt, WaitRequest
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.clients.schemas.training import PassResult, StepResult, TrainStepResult
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.v1 import wire
from pissa_serve.service.records.views import receipt

router = APIRouter(prefix="/futures", tags=["futures"])


class Future(Receipt):
    result: PassResult | StepResult | TrainStepResult | SampleResult | CheckpointInfo | AdapterInfo | None


class EndedFutures(Answer):
    futures: list[Future] = Field(description="Those that have ended. Large ones may be left for the next call.")
    errors: dict[str, Problem] = Field(description="By id: those that are unknown, or cannot run at present.")


@router.post("/wait", response_model=EndedFutures, responses={200: {"content": {wire.MSGPACK: {}}}})
async def wait_for_futures(request: WaitRequest, caller: Caller, server: Server) -> Response:
    """Returns once one of them has ended. With `Accept: application/msgpack`, log-probabilities are a column."""
    waited = await server.futures.wait_for_any(caller, request.ids, request.wait)
    return await wire.waited_response(waited, binary=False)


@router.get("/{future_id}", response_model=Future)
async def get_future(
    future_id: str,
    caller: Caller,
    server: Server,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the outcome.")] = 0,
) -> Response:
    return await wire.future_response(await server.futures.wait(caller, future_id, wait))


@router.post("/{future_id}/cancel")
async def cancel_future(future_id: str, caller: Caller, server: Server) -> Receipt:
    """It fails with the code `cancelled` and changes nothing. One that has ended stays as it is."""
    return receipt(await server.futures.cancel(caller, future_id))
