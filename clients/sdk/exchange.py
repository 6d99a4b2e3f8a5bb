"""One request and its answer: retries, and errors as the server raised them."""

import math
import os
import random
import time
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from pissa_serve.clients.errors import PissaError, TooManyRequestsError, UnavailableError
from pissa_serve.clients.schemas.problems import ErrorAnswer, Model
from pissa_serve.clients.sdk.flows import Awaiting, Blocking, Flow

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 60.0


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
    **options: Any,
) -> Flow[httpx.Response]:
    """Send a request until it is answered. One that is not `repeatable` is resent only if it surely had no effect."""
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
            error = _error_in(response)
            again = isinstance(error, TooManyRequestsError) or (repeatable and isinstance(error, UnavailableError))
            pause = max(pause, retry_after(response))
        failing_since = min(failing_since, time.monotonic())
        bearing = patient and retries.heard and time.monotonic() - failing_since < retries.patience
        if not again or (attempt >= retries.count and not bearing) or pause > MAX_PAUSE_SECONDS:
            raise error
        attempt += 1
        yield pause


def ask(transport: Blocking | Awaiting, answer: type[Model], method: str, path: str, **options: Any) -> Flow[Model]:
    """`send`, with the answer parsed."""
    return parse(answer, (yield from send(transport, method, path, **options)))


def parse(answer: type[Model], response: httpx.Response) -> Model:
    try:
        return answer.model_validate_json(response.content)
    except ValidationError as cause:
        raise PissaError(f"{_origin(response.request)} gave an answer that this client cannot read.") from cause


def retry_after(response: httpx.Response) -> float:
    """The seconds that the server asks for, which it may give as a number or as a date."""
    value = response.headers.get("Retry-After", "0")
    try:
        return float(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def _error_in(response: httpx.Response) -> PissaError:
    try:
        return ErrorAnswer.model_validate_json(response.content).error.as_error()
    except ValidationError:
        kind = TooManyRequestsError if response.status_code == 429 else UnavailableError
        origin = _origin(response.request)
        return kind(
            f"{origin} answered {response.status_code}, but not as pissa serve does. Is it up, and the address right?"
        )


def _origin(request: httpx.Request) -> str:
    return f"{request.url.scheme}://{request.url.netloc.decode()}"
