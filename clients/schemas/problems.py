"""Errors on the wire, and validation failures in words."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from pissa_serve.clients.errors import InvalidRequestError, PissaError, error_from_code
from pissa_serve.clients.schemas.base import Answer

MAX_PROBLEMS_SHOWN = 5
_WORDING = {"missing": "is required", "extra_forbidden": "is not a known setting"}

Model = TypeVar("Model", bound=BaseModel)


class Problem(Answer):
    """A PissaError as data."""

    code: str
    message: str

    @classmethod
    def of(cls, error: PissaError) -> Self:
        return cls(code=error.code, message=str(error).encode(errors="backslashreplace").decode())

    def as_error(self) -> PissaError:
        return error_from_code(self.code, self.message)


class ErrorAnswer(Answer):
    """The body of every answer whose status is 400 or above."""

    error: Problem


def describe_failures(failures: Iterable[Mapping[str, Any]]) -> str:
    """Name each field that pydantic refused. Values are left out, since one may be a secret."""
    sentences = []
    for failure in islice(failures, MAX_PROBLEMS_SHOWN):
        field = ".".join(map(str, failure["loc"]))[:200]
        wording = _WORDING.get(failure["type"])
        sentences.append(f"{field} {wording}" if wording else f"{field}: {failure['msg']}".removeprefix(": "))
    return "; ".join(sentences) + "."


def validated(schema: type[Model], values: Mapping[str, Any]) -> Model:
    """Build a schema, or raise InvalidRequestError."""
    try:
        return schema(**values)
    except ValidationError as error:
        raise InvalidRequestError(describe_failures(error.errors())) from None
