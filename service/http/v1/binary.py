"""The training loop's routes for callers that speak MessagePack.

They come before their JSON twins, which describe them in the OpenAPI schema. They are plain Starlette routes, since
FastAPI's handling of parameters costs as much as all the rest of a small step.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated
from urllib.parse import unquote

from pydantic import Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import Schema
from pissa_serve.clients.schemas.columns import BatchRequest, ForwardBatch, TrainStepBatch
from pissa_serve.clients.schemas.futures import MAX_SEQ, WaitRequest
from pissa_serve.clients.schemas.keys import KEY_PATTERN
from pissa_serve.clients.schemas.problems import describe_failures, validated
from pissa_serve.service.http.context import Services
from pissa_serve.service.http.v1 import wire
from pissa_serve.service.records.intake import Identity

Endpoint = Callable[[Request], Awaitable[Response]]
_MAX_WAIT_BYTES = 2**18


class _Order(Schema):
    key: Annotated[str | None, Field(pattern=KEY_PATTERN, alias="idempotency-key")]
    seq: Annotated[int | None, Field(ge=1, le=MAX_SEQ)]


class _BinaryRoute(Route):
    """Takes a POST only if this header of it names MessagePack."""

    def __init__(self, path: str, name: str, header: bytes, endpoint: Endpoint) -> None:
        super().__init__(path, endpoint, methods=["POST"], name=name, include_in_schema=False)
        self._header = header

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        if match is Match.FULL:
            for name, value in scope["headers"]:
                if name == self._header and wire.MSGPACK.encode() in value.lower():
                    return match, {**found, "route": self}
        return Match.NONE, {}


def binary_routes(server: Services) -> list[Route]:
    def pass_route(ending: str, schema: type[BatchRequest]) -> Route:
        async def submit(request: Request) -> Response:
            named = {"idempotency-key": request.headers.get("idempotency-key"), "seq": request.query_params.get("seq")}
            order, batch = validated(_Order, named), wire.read_msgpack(schema, await request.body())
            caller = request.state.principal
            adapter_id = await server.adapters.identify(caller, unquote(request.path_params["adapter_id"]))
            accepted = await server.training.run(caller, adapter_id, batch, Identity(order.key, order.seq))
            return wire.receipt_response(accepted)

        return _BinaryRoute(f"/v1/adapters/{{adapter_id}}/{ending}", ending.replace("-", "_"), b"content-type", submit)

    async def wait(request: Request) -> Response:
        asked = _read_wait(await request.body())
        waited = await server.futures.wait_for_any(request.state.principal, asked.ids, asked.wait)
        return await wire.waited_response(waited, binary=True)

    return [
        _BinaryRoute("/v1/futures/wait", "wait_for_futures", b"accept", wait),
        pass_route("train-step", TrainStepBatch),
        pass_route("forward-backward", BatchRequest),
        pass_route("forward", ForwardBatch),
    ]


def _read_wait(body: bytes) -> WaitRequest:
    if len(body) > _MAX_WAIT_BYTES:
        raise InvalidRequestError("The body is far larger than any list of futures' ids.")
    try:
        return WaitRequest.model_validate_json(body)
    except ValidationError as error:
        raise InvalidRequestError(describe_failures(error.errors())) from None
