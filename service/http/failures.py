"""Every failure leaves as `{"error": {"code": …, "message": …}}`, to which OpenAI's routes add two fields."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from pissa_serve.clients.errors import (
    InvalidRequestError,
    NotFoundError,
    PissaError,
    QuotaError,
    TooLargeError,
    UnavailableError,
)
from pissa_serve.clients.schemas.problems import ErrorAnswer, Problem, describe_failures
from pissa_serve.service.base.logs import logger
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.http.addresses import own_path
from pissa_serve.service.http.openai import errors as openai
from pissa_serve.service.records.database import is_outage

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_NOT_JSON = "The body must be a JSON object, sent with Content-Type: application/json."
_TOO_DEEP = "The body is nested far deeper than any request."


class BodyLimitError(TooLargeError):
    """The answer names the limit, so that a client can send smaller parts."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"The body is larger than the limit of {limit:,} bytes.")
        self.limit = limit


def failure_response(failure: Exception, path: str) -> Response:
    error = _as_error(failure)
    status, headers = error.status, _HEADERS.get(error.status, {})
    if isinstance(error, QuotaError):
        headers = {"Retry-After": "300"}  # too long for the SDK, which therefore raises at once
    if isinstance(error, BodyLimitError):
        headers = {"Pissa-Max-Body-Bytes": str(error.limit)}
    if isinstance(failure, HTTPException) and not _unparsed(failure):
        status, headers = failure.status_code, dict(failure.headers or {})
    body = ErrorAnswer(error=Problem(code=error.code, message=redact(Problem.of(error).message)))
    if path.startswith(openai.PATHS):
        shaped = openai.openai_error(status, error.code, body.error.message)
        return JSONResponse(shaped, openai.openai_status(status), headers)
    return Response(body.model_dump_json(), status, headers, "application/json")


def answer_failures_as_json(app: FastAPI) -> None:
    """Replace FastAPI's own handlers. The gate catches all else."""

    async def handle(request: Request, failure: Exception) -> Response:
        return failure_response(failure, own_path(request.scope))

    for kind in (RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handle)


def _as_error(failure: Exception) -> PissaError:
    if isinstance(failure, RequestValidationError):
        return _invalid(failure)
    if _unparsed(failure):
        return InvalidRequestError(_TOO_DEEP if isinstance(failure.__cause__, RecursionError) else _NOT_JSON)
    if isinstance(failure, HTTPException):
        return (
            NotFoundError("There is no such route.")
            if failure.status_code == 404
            else InvalidRequestError(failure.detail)
        )
    if isinstance(failure, PissaError):
        return failure
    logger.error("A request failed.", exc_info=failure)
    if is_outage(failure):
        return UnavailableError("The server cannot reach its database, or cannot write to it.")
    return PissaError("The server failed unexpectedly. Its log says why.")


def _unparsed(failure: Exception) -> bool:
    """FastAPI answers 400 when the JSON parser gives up for another reason than syntax."""
    return isinstance(failure, HTTPException) and isinstance(failure.__cause__, ValueError | RecursionError)


def _invalid(failure: RequestValidationError) -> InvalidRequestError:
    problems = failure.errors()
    for problem in problems:
        # A value error on the whole body is a schema's own rule, such as one between two fields.
        no_object = tuple(problem["loc"]) == ("body",) and problem["type"] != "value_error"
        if no_object or problem["type"] == "json_invalid":
            return InvalidRequestError(_NOT_JSON)
    return InvalidRequestError(describe_failures({**problem, "loc": problem["loc"][1:]} for problem in problems))
