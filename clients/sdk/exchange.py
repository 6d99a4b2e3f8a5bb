"""One request and its answer: retries, and errors as the server raised them."""

import math
import os
import random
import time
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx
import msgpack
from pydantic import ValidationError

from pissa_serve.clients.errors import (
    OutdatedServerError,
    PissaError,
    TooLargeError,
    TooManyRequestsError,
    UnavailableError,
)
from pissa_serve.clients.schemas.problems import ErrorAnswer, Model
from pissa_serve.clients.sdk.flows import Awaiting, Blocking, Flow

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 60.0
HASTY_SECONDS = 2.0
BINARY = "application/msgpack"
_NOT_UNDERSTOOD = (400, 404, 405, 413, 415, 422)


class BodyTooLargeError(TooLargeError):
    """A refusal that says what the server takes."""

    limit: int


def segment(text: str) -> str:
    """Text as one segment of a path, whatever it holds."""
    return quote(text, safe="").replace(".", "%2E") or "%20"


def given(**values: Any) -> dict[str, Any]:
    """Those that are not None, with paths as text."""
    present = {name: value for name, value in values.items() if value is not None}
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in present.items()}


def send(
    transport: Blocking | Awaiting,
    method: str,
    path: str,
    *,
    repeatable: bool = True,
    patient: bool = False,
    protocol: int = 1,
    **options: Any,
) -> Flow[httpx.Response]:
    """Send a request until it is answered. One that is not `repeatable` is resent only if it surely had no effect.

    `protocol` is the first version of the API that has this request.
    """
    request = transport.http.build_request(method, path, **options)
    attempt, retries, failing_since = 0, transport.retries, math.inf
    while True:
        pause = min(FIRST_PAUSE_SECONDS * 2 ** min(attempt, 3), MAX_PAUSE_SECONDS) * random.uniform(0.75, 1)
        error: PissaError
        try:
            response: httpx.Response = yield request
        except httpx.RequestError as cause:
            error = UnavailableError(f"No answer from {_origin(request)}: {str(cause) or type(cause).__name__}.")
            again = repeatable or isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
        else:
            if response.is_success:
                retries.heard = True
                return response
            error = error_in(response, protocol)
            again = isinstance(error, TooManyRequestsError) or (repeatable and isinstance(error, UnavailableError))
            pause = max(pause, retry_after(response))
        failing_since = min(failing_since, time.monotonic())
        bearing = patient and retries.heard and time.monotonic() - failing_since < retries.patience
        if not again or (attempt >= retries.count and not bearing) or pause > MAX_PAUSE_SECONDS:
            raise error
        attempt += 1
        yield pause


def send_once(transport: Blocking | Awaiting, method: str, path: str) -> Flow[httpx.Response | None]:
    """For tidying up on the way out, which must not hang on a dead server. None: there was no answer."""
    try:
        response: httpx.Response = yield transport.http.build_request(method, path, timeout=HASTY_SECONDS)
    except httpx.RequestError:
        return None
    return response


def ask(transport: Blocking | Awaiting, answer: type[Model], method: str, path: str, **options: Any) -> Flow[Model]:
    """`send`, with the answer parsed."""
    return parse(answer, (yield from send(transport, method, path, **options)))


def parse(answer: type[Model], response: httpx.Response) -> Model:
    try:
        return answer.model_validate_json(response.content)
    except ValidationError as cause:
        raise _unreadable(response) from cause


def parse_binary(answer: type[Model], response: httpx.Response) -> Model:
    try:
        return answer.model_validate(msgpack.unpackb(response.content))
    except ValueError as cause:
        raise _unreadable(response) from cause


def retry_after(response: httpx.Response) -> float:
    """The seconds that the server asks for, which it may give as a number or as a date."""
    value = response.headers.get("Retry-After", "0")
    try:
        return float(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def error_in(response: httpx.Response, protocol: int) -> PissaError:
    origin, status = _origin(response.request), response.status_code
    try:
        error = ErrorAnswer.model_validate_json(response.content).error.as_error()
    except ValidationError:
        if status == 413:
            return TooLargeError(
                f"A proxy in front of {origin} refused the body's size. Lower the client's body_bytes."
            )
        kind = TooManyRequestsError if status == 429 else UnavailableError
        return kind(f"{origin} answered {status}, but not as pissa serve does. Is it up, and the address right?")
    if status in _NOT_UNDERSTOOD and (_number(response, "Pissa-Protocol") or 1) < protocol:
        return OutdatedServerError(
            f"The server at {origin} is older than this client and must be upgraded. "
            "Until then, use the client of the server's release."
        )
    if status == 413 and (limit := _number(response, "Pissa-Max-Body-Bytes")):
        error = BodyTooLargeError(str(error))
        error.limit = limit
    return error


def _number(response: httpx.Response, header: str) -> int | None:
    value = response.headers.get(header, "")
    return int(value) if value.isdecimal() else None


def _unreadable(response: httpx.Response) -> PissaError:
    return PissaError(f"{_origin(response.request)} gave an answer that this client cannot read.")


def _origin(request: httpx.Request) -> str:
    return f"{request.url.scheme}://{request.url.netloc.decode()}"
