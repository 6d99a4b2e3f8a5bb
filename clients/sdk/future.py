"""A request that a pool has accepted."""

import math
import time
import uuid
from typing import Any, Generic

from pissa_serve.clients.errors import UnavailableError, WaitTimeoutError
from pissa_serve.clients.schemas.base import Item, Schema
from pissa_serve.clients.schemas.futures import MAX_WAIT_SECONDS, FutureInfo, Receipt
from pissa_serve.clients.sdk.exchange import ask, segment
from pissa_serve.clients.sdk.flows import Connected, Flow, Transport, operation

RETRY_SECONDS = 0.5


class Future(Connected[Transport], Generic[Transport, Item]):
    """The request runs whether or not anybody asks for its result."""

    def __init__(self, transport: Transport, receipt: Receipt, result: type[Item]) -> None:
        super().__init__(transport)
        self.id, self.adapter = receipt.id, receipt.adapter
        self._answer: Any = FutureInfo[result]  # type: ignore[valid-type]
        self._ended: FutureInfo[Item] | None = None

    def __repr__(self) -> str:
        return f"Future({self.id!r})"

    @operation
    def done(self) -> Flow[bool]:
        """Whether `result` would return or raise at once."""
        yield from self._look(0, patient=False)
        return self._ended is not None

    @operation
    def result(self, timeout: float | None = None) -> Flow[Item]:
        """Wait for the request, and return its result or raise its error."""
        return self.outcome(timeout)

    def outcome(self, timeout: float | None = None) -> Flow[Item]:
        """`result`, for other flows."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._ended is None:
            try:
                yield from self._look(deadline - time.monotonic(), patient=timeout is None)
            except UnavailableError:
                if timeout is None or time.monotonic() >= deadline:
                    raise
                yield RETRY_SECONDS
            if self._ended is None and time.monotonic() >= deadline:
                raise WaitTimeoutError(f"{self.id} has not ended after {timeout:g} s.")
        if self._ended.error:
            raise self._ended.error.as_error()
        assert self._ended.result is not None
        return self._ended.result

    def _look(self, seconds: float, patient: bool) -> Flow[None]:
        if self._ended is None:
            wait = max(0, min(seconds, MAX_WAIT_SECONDS, (self._transport.http.timeout.read or math.inf) / 2))
            path, query = f"/v1/futures/{segment(self.id)}", {"wait": round(wait, 3)}
            info = yield from ask(self._transport, self._answer, "GET", path, params=query, patient=patient)
            self._ended = None if info.status == "queued" else info


def submit(
    transport: Transport, method: str, path: str, request: Schema | None, result: type[Item]
) -> Flow[Future[Transport, Item]]:
    """The key makes a resend harmless."""
    headers = {"Idempotency-Key": uuid.uuid4().hex, "Content-Type": "application/json"}
    body = request and request.model_dump_json(exclude_unset=True)
    receipt = yield from ask(transport, Receipt, method, path, content=body, headers=headers, patient=True)
    return Future(transport, receipt, result)
