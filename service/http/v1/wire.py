"""The two forms of bodies under /v1: JSON, and MessagePack for batches and their results."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgpack
from fastapi import Response
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.columns import Scores
from pissa_serve.clients.schemas.futures import Receipt
from pissa_serve.clients.schemas.problems import Model, Problem, describe_failures
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.operations.futures import ANSWER_BYTES, Waited
from pissa_serve.service.records.requests import FutureState

JSON, MSGPACK = "application/json", "application/msgpack"
MAX_MAPS = 8
_RECEIPT_FIELDS = tuple(Receipt.model_fields)
_LIMITS = {"max_map_len": 32, "max_array_len": 0, "max_ext_len": 0, "max_str_len": 1024}
"""No request has arrays or many maps, and a few bytes can describe millions of them."""
_QUICK_BYTES = 2**14
"""Larger results become JSON on a thread, not on the event loop."""
_ONE_THREAD = ThreadPoolExecutor(1)
"""The largest take turns, since on the way each takes a dozen times its size."""


def read_msgpack(schema: type[Model], body: bytes) -> Model:
    maps = 0

    def count(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal maps
        if (maps := maps + 1) > MAX_MAPS:
            raise ValueError("it has far more maps than any request")
        return fields

    try:
        fields = msgpack.unpackb(body, object_hook=count, **_LIMITS)
    except (ValueError, msgpack.UnpackException) as error:
        reason = str(error)[:100] or "it is malformed, or nested far deeper than any request"
        raise InvalidRequestError(f"The body must be one MessagePack map, with columns as bin: {reason}.") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("The body must be one MessagePack map.")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequestError(describe_failures(error.errors())) from None


def binary_body(schema: type[BaseModel]) -> dict[str, Any]:
    """What a route's OpenAPI description says of its MessagePack body."""
    whole = schema.model_json_schema()
    definitions = whole.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(each) for each in node]
        if not isinstance(node, dict):
            return node
        referred = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inlined(value) for key, value in (referred | node).items() if key != "$ref"}

    return {"requestBody": {"required": True, "content": {MSGPACK: {"schema": inlined(whole)}}}}


def receipt_response(request: FutureState) -> Response:
    return Response(to_json(_receipt(request)), 202, media_type=JSON)


async def future_response(request: FutureState) -> Response:
    return await _json_response(request.result_bytes, lambda: _with_lists(request))


async def waited_response(waited: Waited, binary: bool) -> Response:
    errors = {}
    for future_id, error in waited.errors.items():
        sendable = future_id.encode(errors="backslashreplace").decode()  # JSON can hold half a surrogate pair
        errors[sendable] = {"code": error.code, "message": redact(Problem.of(error).message)}
    if not binary:
        size = sum(request.result_bytes for request in waited.ended)
        return await _json_response(size, lambda: {"futures": list(map(_with_lists, waited.ended)), "errors": errors})
    # A result is stored as MessagePack, so it is passed on unparsed.
    packer = msgpack.Packer()
    pieces = [packer.pack_map_header(2), packer.pack("futures"), packer.pack_array_header(len(waited.ended))]
    for request in waited.ended:
        packed = packer.pack(_receipt(request) | {"result": None})
        pieces += [packed[:-1], request.result] if request.result else [packed]  # its last byte is the nil
    return Response(b"".join([*pieces, packer.pack("errors"), packer.pack(errors)]), media_type=MSGPACK)


async def _json_response(size: int, content: Callable[[], Any]) -> Response:
    def write() -> bytes:
        return to_json(content(), inf_nan_mode="null")

    if size <= _QUICK_BYTES:
        return Response(write(), media_type=JSON)
    threads = _ONE_THREAD if size > ANSWER_BYTES else None
    return Response(await asyncio.get_running_loop().run_in_executor(threads, write), media_type=JSON)


def _receipt(request: FutureState) -> dict[str, Any]:
    return {name: getattr(request, name) for name in _RECEIPT_FIELDS}


def _with_lists(request: FutureState) -> dict[str, Any]:
    result = msgpack.unpackb(request.result) if request.result else None
    if result and request.kind in ("forward", "forward_backward", "train_step"):
        result["logprobs"] = Scores.model_validate(result).as_lists().logprobs
        del result["offsets"]
    return _receipt(request) | {"result": result}
