"""Streams an answer from /v1/chat/completions."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from pissa_serve.clients.errors import UnavailableError
from pissa_serve.clients.schemas.problems import ErrorAnswer
from pissa_serve.clients.sdk.exchange import error_in


def stream_choices(http: httpx.Client, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """It waits for as long as the pool's queue takes. Closing it hangs up, which cancels the sample."""
    content, headers = json.dumps({**body, "stream": True}), {"Content-Type": "application/json"}
    timeout = httpx.Timeout(None, connect=http.timeout.connect)
    try:
        with http.stream("POST", "/v1/chat/completions", content=content, headers=headers, timeout=timeout) as response:
            if not response.is_success:
                response.read()
                raise error_in(response, protocol=1)
            for data in (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: ")):
                if data == "[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise ErrorAnswer.model_validate(event).error.as_error()
                yield from event["choices"]
    except httpx.RequestError as cause:
        raise UnavailableError(f"No answer from {http.base_url}: {str(cause) or type(cause).__name__}.") from None
    raise UnavailableError("The server's answer broke off.")
