"""A request that a pool has accepted."""

import uuid
from collections.abc import Iterable
from typing import Any, Generic, cast

from pydantic import ValidationError

from pissa_serve.clients.errors import InvalidRequestError, JobCancelledError, PissaError
from pissa_serve.clients.schemas.base import Answer, Item, Schema
from pissa_serve.clients.schemas.columns import Scores, StepScores
from pissa_serve.clients.schemas.futures import Receipt
from pissa_serve.clients.schemas.training import PassResult, TrainStepResult
from pissa_serve.clients.sdk.exchange import ask, parse, segment, send_once
from pissa_serve.clients.sdk.flows import Connected, Flow, Transport, operation
from pissa_serve.clients.sdk.tickets import EndedReceipt, Ticket
from pissa_serve.clients.sdk.waiting import look, wait_for

_SENT_AS: dict[type[Answer], type[Scores]] = {PassResult: Scores, TrainStepResult: StepScores}


class Future(Connected[Transport], Generic[Transport, Item]):
    """The request runs whether or not anybody asks for its result."""

    def __init__(self, transport: Transport, receipt: Receipt, result: type[Item]) -> None:
        super().__init__(transport)
        self.id, self.adapter, self.seq = receipt.id, receipt.adapter, receipt.seq
        self._answer, self._ticket = result, Ticket(receipt.id)
        self._result: Item | None = None
        self._cancel_path = f"/v1/futures/{segment(receipt.id)}/cancel"
        transport.uncollected.add(self._ticket)

    def __repr__(self) -> str:
        return f"Future({self.id!r})"

    @operation
    def done(self) -> Flow[bool]:
        """Whether `result` would return or raise at once."""
        if not self._ticket.ended:
            yield from look(self._transport, [self._ticket], 0)
        if self._ticket.trouble and not self._ticket.ended:
            raise self._ticket.trouble
        return self._ticket.ended is not None

    @operation
    def result(self, timeout: float | None = None) -> Flow[Item]:
        """Wait for the request, and return its result or raise its error."""
        return self.outcome(timeout)

    @operation
    def cancel(self) -> Flow[bool]:
        """True: the request is cancelled and has changed nothing. False: it had ended in another way."""
        if not self._ticket.ended:
            receipt = yield from ask(self._transport, Receipt, "POST", self._cancel_path, patient=True, protocol=2)
            self._note(receipt)
        return self._cancelled

    def outcome(self, timeout: float | None = None) -> Flow[Item]:
        """`result`, for other flows."""
        yield from _wait(self._transport, [self], timeout)
        return self._read()

    @property
    def _cancelled(self) -> bool:
        error = self._ticket.ended.error if self._ticket.ended else None
        return error is not None and error.code == JobCancelledError.code

    def _note(self, receipt: Receipt) -> None:
        """A receipt has all that there is to know of a failure, but lacks a success's result."""
        if receipt.error:
            self._ticket.ended = EndedReceipt(**dict(receipt))
            self._transport.uncollected.discard(self._ticket)

    def _read(self) -> Item:
        ended = self._ticket.ended
        assert ended is not None
        if ended.error:
            raise ended.error.as_error()
        if self._result is None:
            try:
                sent = _SENT_AS.get(self._answer, self._answer).model_validate(ended.result)
            except ValidationError as cause:
                raise PissaError(f"{self.id} has a result that this client cannot read.") from cause
            self._result = cast(Item, sent.as_lists() if isinstance(sent, Scores) else sent)
        return self._result


def results(transport: Transport, futures: Iterable[Future[Any, Item]], timeout: float | None) -> Flow[list[Item]]:
    futures = list(futures)
    if not all(isinstance(future, Future) and future._transport is transport for future in futures):
        raise InvalidRequestError("A client can wait only for futures that it gave out.")
    yield from _wait(transport, futures, timeout)
    return [future._read() for future in futures]


def submit(
    transport: Transport, method: str, path: str, request: Schema | None, result: type[Item], protocol: int = 1
) -> Flow[Future[Transport, Item]]:
    """The key makes a resend harmless."""
    headers = {"Idempotency-Key": uuid.uuid4().hex, "Content-Type": "application/json"}
    options = {"content": request and request.model_dump_json(exclude_unset=True), "headers": headers}
    receipt = yield from ask(transport, Receipt, method, path, patient=True, protocol=protocol, **options)
    return Future(transport, receipt, result)


def _wait(transport: Transport, futures: list[Future[Any, Any]], timeout: float | None) -> Flow[None]:
    try:
        yield from wait_for(transport, [future._ticket for future in futures], timeout)
    except KeyboardInterrupt as interrupt:
        if transport.cancel_on_interrupt:
            yield from _cancel_hastily(transport, futures, interrupt)
        raise


def _cancel_hastily(transport: Transport, futures: list[Future[Any, Any]], interrupt: BaseException) -> Flow[None]:
    """The last first, so that no step runs without the pass before it."""
    for future in reversed([future for future in futures if not future._ticket.ended]):
        response = yield from send_once(transport, "POST", future._cancel_path)
        if response is None:
            interrupt.add_note(f"The server did not answer, so {future.id} may still run.")
            return
        if response.is_success:
            future._note(parse(Receipt, response))
        interrupt.add_note(f"Cancelled {future.id}." if future._cancelled else f"{future.id} could not be cancelled.")
