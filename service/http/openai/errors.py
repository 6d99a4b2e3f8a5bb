"""Failures as OpenAI's clients expect them."""

import re
from typing import Any

PATHS = ("/v1/models", "/v1/completions", "/v1/chat/")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_PARAMETER = re.compile(r"([a-z_]+(?:\.[\w\[\]-]+)*)(?::| is required| is not a known setting)")


def openai_status(status: int) -> int:
    return 400 if status == 422 else status


def openai_error(status: int, code: str, message: str) -> dict[str, Any]:
    """`code` is the service's own. `param` is the setting with which the message begins, if it does."""
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    named = _PARAMETER.match(message)
    return {"error": {"message": message, "type": kind, "param": named and named[1], "code": code}}
