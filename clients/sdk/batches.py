"""Sends a pass: in one body, or where that would be too large in parts, which count as one request."""

import uuid
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import msgpack

from pissa_serve.clients.errors import TooLargeError
from pissa_serve.clients.schemas.base import Item
from pissa_serve.clients.schemas.columns import ITEM_BYTES, MAX_PARTS, BatchRequest, Columns
from pissa_serve.clients.schemas.futures import Receipt
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.training import Datum, PassRequest
from pissa_serve.clients.sdk.exchange import BINARY, BodyTooLargeError, ask, send, send_once
from pissa_serve.clients.sdk.flows import Flow, Transport
from pissa_serve.clients.sdk.future import Future

ENVELOPE_BYTES = 512
"""More than all that a body holds beside its columns' values."""
Batch = Iterable[Datum] | Columns


def as_columns(data: Batch) -> Columns:
    if isinstance(data, Columns):
        return data
    items: Any = list(data) if isinstance(data, Iterable) else data
    if not (isinstance(items, list) and items and all(isinstance(item, Datum) for item in items)):
        items = validated(PassRequest, {"data": items}).data
    return Columns.of(items)


def split(columns: Columns, body_bytes: int) -> list[range]:
    """The fewest runs of sequences that each fit a body. One that is too long by itself is a run of its own."""
    token_bytes = _token_bytes(columns)
    bytes_before = [start * token_bytes + index * ITEM_BYTES for index, start in enumerate(columns.starts)]
    runs, start = [], 0
    while start < len(columns.lengths):
        fitting = bisect_right(bytes_before, bytes_before[start] + body_bytes - ENVELOPE_BYTES) - 1
        runs.append(range(start, max(fitting, start + 1)))
        start = runs[-1].stop
    return runs


def submit_batch(
    transport: Transport, path: str, request: BatchRequest, result: type[Item]
) -> Flow[Future[Transport, Item]]:
    columns, settings, key = request.columns, request.model_dump(exclude={"columns", "parts"}), uuid.uuid4().hex
    assert columns is not None
    while True:
        body_bytes = transport.body_bytes
        try:
            receipt = yield from _send(transport, path, columns, split(columns, body_bytes), settings, key)
            return Future(transport, receipt, result)
        except BodyTooLargeError as refusal:
            transport.body_bytes = min(transport.body_bytes, refusal.limit)
            _check_longest(columns, refusal.limit)
            if refusal.limit >= body_bytes:
                raise TooLargeError(str(refusal)) from None


def _send(
    transport: Transport, path: str, columns: Columns, runs: list[range], settings: dict[str, Any], key: str
) -> Flow[Receipt]:
    if len(runs) == 1:
        return (yield from _post(transport, path, settings | {"columns": columns.model_dump()}, key))
    if len(runs) > MAX_PARTS:
        raise TooLargeError(f"The batch needs {len(runs):,} parts, and a request has at most {MAX_PARTS:,}.")
    name = uuid.uuid4().hex
    try:
        for number, run in enumerate(runs):
            body = msgpack.packb(columns.sequences(run.start, run.stop).model_dump())
            route, headers = f"/v1/batches/{name}/parts/{number}", {"Content-Type": BINARY}
            yield from send(transport, "PUT", route, content=body, headers=headers, patient=True, protocol=2)
        return (yield from _post(transport, path, settings | {"parts": {"batch": name, "count": len(runs)}}, key))
    except GeneratorExit:
        raise
    except BaseException:  # Ctrl-C too: until they expire, the parts take up the tenant's room
        yield from send_once(transport, "DELETE", f"/v1/batches/{name}")
        raise


def _post(transport: Transport, path: str, fields: dict[str, Any], key: str) -> Flow[Receipt]:
    options = {"content": msgpack.packb(fields), "headers": {"Idempotency-Key": key, "Content-Type": BINARY}}
    return ask(transport, Receipt, "POST", path, patient=True, protocol=2, **options)


def _check_longest(columns: Columns, limit: int) -> None:
    longest = max(columns.lengths)
    if (needed := longest * _token_bytes(columns) + ITEM_BYTES + ENVELOPE_BYTES) > limit:
        raise TooLargeError(
            f"Sequence {columns.lengths.index(longest)} has {longest:,} tokens and needs a body of {needed:,} bytes, "
            f"but the server takes {limit:,}. Shorten it, or raise the server's max_body_bytes."
        ) from None


def _token_bytes(columns: Columns) -> int:
    return sum(columns.widths.values())
