"""A handle on one adapter in a pool."""

import asyncio
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from pissa_serve.clients.errors import NotFoundError
from pissa_serve.clients.schemas.adapters import AdapterInfo, History, LoadRequest, StepRecord
from pissa_serve.clients.schemas.base import DType, Item, Schema
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo, Engine, SaveRequest
from pissa_serve.clients.schemas.columns import BatchRequest, ForwardBatch, TrainStepBatch
from pissa_serve.clients.schemas.init import ExpertFormat
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.sampling import IN_FLIGHT, InFlight
from pissa_serve.clients.schemas.training import Loss, LossName, PassResult, StepRequest, StepResult, TrainStepResult
from pissa_serve.clients.sdk.batches import Batch, as_columns, submit_batch
from pissa_serve.clients.sdk.download import download_files
from pissa_serve.clients.sdk.exchange import ask, given, segment, send
from pissa_serve.clients.sdk.flows import Connected, Flow, Transport, operation
from pissa_serve.clients.sdk.future import Future, submit
from pissa_serve.clients.sdk.init_job import InitJob
from pissa_serve.clients.sdk.sampler import Sampler

EXPORT_SECONDS = 86_400
"""How long the server keeps an export whose download was abandoned."""

Stored = CheckpointInfo | str | os.PathLike[str]
"""A checkpoint, its id, or a location on the server."""


def origin_fields(job: InitJob[Any] | str | None, checkpoint: Stored | None, peft: Stored | None) -> dict[str, Any]:
    named = given(job=job, checkpoint=checkpoint, peft=peft)
    return {name: value.id if isinstance(value, InitJob | CheckpointInfo) else value for name, value in named.items()}


class Adapter(Connected[Transport]):
    """Requests run in the order of the calls. One that gives a Future returns as soon as the server has recorded it."""

    def __init__(self, transport: Transport, adapter_id: str) -> None:
        super().__init__(transport)
        self.id = adapter_id
        self._path = f"/v1/adapters/{segment(adapter_id)}"
        self._model: str | None = None
        self._turn = asyncio.Lock()
        self._lost_pass = False
        """Whether a `forward_backward` since the last step has raised. The server may not know of it."""

    def __repr__(self) -> str:
        return f"Adapter({self.id!r})"

    @operation
    def info(self) -> Flow[AdapterInfo]:
        return ask(self._transport, AdapterInfo, "GET", self._path, patient=True)

    @operation
    def history(self) -> Flow[tuple[StepRecord, ...]]:
        """The loss and gradient norm of its recent steps, oldest first."""
        return (yield from ask(self._transport, History, "GET", f"{self._path}/history", patient=True)).steps

    @operation
    def forward(
        self,
        data: Batch,
        loss: Loss | LossName = "cross_entropy",
        *,
        reference: bool = False,
        return_logprobs: bool = True,
    ) -> Flow[Future[Transport, PassResult]]:
        """The loss and log-probabilities. With `reference` the adapter is off, which leaves the original model."""
        fields = {"loss": loss, "return_logprobs": return_logprobs, "reference": reference}
        return self._in_turn(self._pass("/forward", ForwardBatch, data, fields, PassResult))

    @operation
    def forward_backward(
        self, data: Batch, loss: Loss | LossName = "cross_entropy", *, return_logprobs: bool = True
    ) -> Flow[Future[Transport, PassResult]]:
        """As `forward`, and the loss's gradient is added to the pending one."""
        fields = {"loss": loss, "return_logprobs": return_logprobs}
        return self._in_turn(self._noting_loss(self._pass("/forward-backward", BatchRequest, data, fields, PassResult)))

    @operation
    def optim_step(
        self, /, learning_rate: float, *, strict: bool = False, **settings: float
    ) -> Flow[Future[Transport, StepResult]]:
        """Apply the pending gradient with AdamW. `settings` are the other fields of AdamSettings.

        If `strict`, and a pass since the last step was refused, failed or cancelled, it drops the gradient and fails.
        """
        request = validated(StepRequest, {"learning_rate": learning_rate, **settings, **given(strict=strict or None)})
        path, protocol = f"{self._path}/optim-step", 2 if strict else 1
        return self._in_turn(
            self._stepping(strict, submit(self._transport, "POST", path, request, StepResult, protocol))
        )

    @operation
    def train_step(
        self,
        /,
        data: Batch,
        loss: Loss | LossName = "cross_entropy",
        *,
        learning_rate: float,
        return_logprobs: bool = True,
        strict: bool = False,
        **settings: float,
    ) -> Flow[Future[Transport, TrainStepResult]]:
        """`forward_backward` and `optim_step` as one request, all or nothing."""
        step = validated(StepRequest, {"learning_rate": learning_rate, "strict": strict, **settings})
        fields = {"loss": loss, "return_logprobs": return_logprobs, **dict(step)}
        return self._in_turn(
            self._stepping(strict, self._pass("/train-step", TrainStepBatch, data, fields, TrainStepResult))
        )

    @operation
    def save(self, /, name: str | None = None, **settings: Any) -> Flow[Future[Transport, CheckpointInfo]]:
        """Write a checkpoint to the server's store. `settings` are the other fields of SaveRequest."""
        return self._save(name=name, **settings)

    @operation
    def load(
        self,
        checkpoint: Stored | None = None,
        *,
        job: InitJob[Any] | str | None = None,
        peft: Stored | None = None,
        optimizer: bool | None = None,
    ) -> Flow[Future[Transport, AdapterInfo]]:
        """Replace the adapter's state with stored weights of the same shape.

        With `job`, `peft` is an adapter that was trained on its residual.
        """
        request = validated(LoadRequest, {**origin_fields(job, checkpoint, peft), "optimizer": optimizer})
        return self._submit("POST", "/load", request, AdapterInfo)

    @operation
    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        merged: bool = False,
        dtype: DType | None = None,
        expert_format: ExpertFormat | None = None,
        engine: Engine = "peft",
    ) -> Flow[Path]:
        """Write a LoRA for the original model as `engine` reads it, or a merged model, to a folder on this machine."""
        form = "merged" if merged else "peft"
        future = yield from self._save(
            format=form, dtype=dtype, expert_format=expert_format, engine=engine, ttl_seconds=EXPORT_SECONDS
        )
        saved = yield from future.outcome()
        route = f"/v1/checkpoints/{saved.id}"
        written = yield from download_files(self._transport, f"{route}/files", saved.files, Path(folder).expanduser())
        with suppress(NotFoundError):
            yield from send(self._transport, "DELETE", route, patient=True)
        return written

    @operation
    def sampler(self, *, in_flight: bool = False) -> Flow[Sampler[Transport]]:
        """Freeze the adapter as the requests so far leave it, to sample from while training goes on.

        With `in_flight` it does not wait, and the adapter's earlier in-flight samplers move on to these weights too.
        """
        if in_flight:
            if self._model is None:
                self._model = (yield from ask(self._transport, AdapterInfo, "GET", self._path, patient=True)).model
            save = yield from self._save(format="sampler", name=IN_FLIGHT, overwrite=True)
            return Sampler(
                self._transport,
                self._model,
                None,
                in_flight=InFlight(adapter=save.adapter or self.id, seq=save.seq or 0),
            )
        saved = yield from (yield from self._save(format="sampler")).outcome()
        return Sampler(self._transport, saved.model, saved.id, temporary=True)

    @operation
    def delete(self) -> Flow[AdapterInfo]:
        """Delete it after the requests so far. Its checkpoints stay."""
        return (yield from (yield from self._submit("DELETE", "", None, AdapterInfo)).outcome())

    def _save(self, **settings: Any) -> Flow[Future[Transport, CheckpointInfo]]:
        return self._submit("POST", "/save", validated(SaveRequest, given(**settings)), CheckpointInfo)

    def _submit(
        self, method: str, route: str, request: Schema | None, result: type[Item]
    ) -> Flow[Future[Transport, Item]]:
        return self._in_turn(submit(self._transport, method, self._path + route, request, result))

    def _pass(
        self, route: str, schema: type[BatchRequest], data: Batch, fields: dict[str, Any], result: type[Item]
    ) -> Flow[Future[Transport, Item]]:
        request = validated(schema, {"columns": as_columns(data), **fields})
        return (yield from submit_batch(self._transport, self._path + route, request, result))

    def _noting_loss(self, submission: Flow[Future[Transport, Item]]) -> Flow[Future[Transport, Item]]:
        try:
            return (yield from submission)
        except BaseException:
            self._lost_pass = True
            raise

    def _stepping(self, strict: bool, submission: Flow[Future[Transport, Item]]) -> Flow[Future[Transport, Item]]:
        if strict and self._lost_pass:
            headers, route = {"Idempotency-Key": uuid.uuid4().hex}, f"{self._path}/missing-pass"
            yield from send(self._transport, "POST", route, headers=headers, patient=True, protocol=2)
        future = yield from submission
        self._lost_pass = False
        return future

    def _in_turn(self, submission: Flow[Future[Transport, Item]]) -> Flow[Future[Transport, Item]]:
        """Coroutines that run at once, as under `gather`, are sent in the order in which they started."""
        yield self._turn
        try:
            return (yield from submission)
        finally:
            if self._turn.locked():
                self._turn.release()
