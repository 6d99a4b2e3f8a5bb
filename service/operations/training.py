"""Accepts passes and steps. A call has recorded the request when it returns, and `Futures` gives the outcome."""

import asyncio
from collections.abc import Callable
from typing import Any

from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from pissa_serve.actors.training.orders import check_columns, check_routing
from pissa_serve.clients.errors import PissaError, TooManyRequestsError
from pissa_serve.clients.schemas.base import Schema
from pissa_serve.clients.schemas.columns import BatchRequest, Columns, ForwardBatch, Parts
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.clients.schemas.training import ForwardRequest, PassRequest, StepRequest
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.operations.batches import MissingPartError, UploadedBatches
from pissa_serve.service.operations.intake import Intake, digest, looked_up
from pissa_serve.service.records.intake import Entry, Identity, Submission
from pissa_serve.service.records.payloads import Nothing, Pass, pack_payload
from pissa_serve.service.records.pools import pool_routing
from pissa_serve.service.records.requests import FutureState

GROUPED_TOKENS = 2**14
"""A larger batch has a thread and a transaction of its own, so that it holds up neither the event loop nor a group."""
JOINS_AT_ONCE = 2
"""Each holds its batch three times over."""
AnyPass = PassRequest | BatchRequest


class Training:
    def __init__(self, intake: Intake, batches: UploadedBatches) -> None:
        self._intake, self._batches = intake, batches
        self._joining = asyncio.Semaphore(JOINS_AT_ONCE)

    async def run(self, principal: Principal, adapter_id: str, request: AnyPass, identity: Identity) -> FutureState:
        """A `forward`, a `forward_backward` or a `train_step`, by the request's type."""
        if isinstance(request, PassRequest):
            tokens = sum(len(datum.tokens) for datum in request.data)
        elif request.parts:
            async with self._joining:
                return await run_in_threadpool(self._run_parts, principal, adapter_id, request, request.parts, identity)
        else:
            tokens = _columns(request).size

        def submission() -> Submission:
            columns, kind = _columns(request), _kind(request)
            payload = _payload(request, columns)
            check = _check(request, lambda: (columns, payload))
            return Submission(principal, kind, adapter_id, identity, digest(kind, adapter_id, identity, payload), check)

        if tokens <= GROUPED_TOKENS:
            return await self._intake.accept(submission())
        return await run_in_threadpool(lambda: self._intake.accept_alone(submission()))

    async def step(
        self, principal: Principal, adapter_id: str, request: StepRequest, identity: Identity
    ) -> FutureState:
        return await self._submit(principal, adapter_id, "optim_step", request, identity)

    async def skip(self, principal: Principal, adapter_id: str, identity: Identity) -> None:
        """Use up a sequence number, so that later ones need not wait for it. It counts as a pass that is missing."""
        await self._submit(principal, adapter_id, "skip", Nothing(), identity)

    async def _submit(
        self, principal: Principal, adapter_id: str, kind: Kind, body: Schema, name: Identity
    ) -> FutureState:
        entry, hashed = Entry(pack_payload(body)), digest(kind, adapter_id, name, body)
        return await self._intake.accept(Submission(principal, kind, adapter_id, name, hashed, lambda *_: entry))

    def _run_parts(
        self, principal: Principal, adapter_id: str, request: BatchRequest, parts: Parts, identity: Identity
    ) -> FutureState:
        def join() -> tuple[Columns, bytes]:
            columns = self._batches.joined(principal, parts)
            return columns, _payload(request, columns)

        kind = _kind(request)
        hashed = digest(kind, adapter_id, identity, request)  # of the batch's name: at a resend the parts are gone
        try:
            if identity.seq is None:  # a numbered one may be let into a full queue
                self._batches.check_room(principal, parts.batch)
            check = _check(request, looked_up(join))
            submission = Submission(principal, kind, adapter_id, identity, hashed, check, parts.batch)
            return self._intake.accept_alone(submission)
        except PissaError as refusal:
            if isinstance(refusal, TooManyRequestsError):
                self._batches.keep_waiting(principal, parts.batch)
            elif refusal.status < 500 and not isinstance(refusal, MissingPartError):
                self._batches.drop(principal, parts.batch)
            raise


def _kind(request: AnyPass) -> Kind:
    if isinstance(request, StepRequest):
        return "train_step"
    return "forward" if isinstance(request, ForwardRequest | ForwardBatch) else "forward_backward"


def _columns(request: AnyPass) -> Columns:
    if isinstance(request, PassRequest):
        return Columns.of(request.data)
    assert request.columns is not None
    return request.columns


def _payload(request: AnyPass, columns: Columns) -> bytes:
    reference = isinstance(request, ForwardRequest | ForwardBatch) and request.reference
    step = None
    if isinstance(request, StepRequest):
        step = StepRequest(**{name: getattr(request, name) for name in StepRequest.model_fields})
    return pack_payload(Pass.of(columns, request.loss, request.return_logprobs, reference, step))


def _check(request: AnyPass, packed: Callable[[], tuple[Columns, bytes]]) -> Callable[[Session, Any], Entry]:
    def check(_: Session, pool: Any) -> Entry:
        columns, payload = packed()
        check_columns(columns, request.loss, pool.facts["vocab_size"], pool.settings["max_sequence_tokens"])
        check_routing(columns, pool_routing(pool.facts))
        return Entry(payload, columns.size, large_result=request.return_logprobs)

    return check
