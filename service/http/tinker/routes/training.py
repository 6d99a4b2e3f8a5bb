"""A training client's requests. Each is answered with the id of a future, and notes what its result will need."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import PissaError, QuotaError, TooManyRequestsError
from pissa_serve.clients.schemas.adapters import AdapterRequest
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.columns import BatchRequest, ForwardBatch
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.sampling import IN_FLIGHT
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.tinker import bodies, names
from pissa_serve.service.http.tinker.encryption import parse_recipients
from pissa_serve.service.http.tinker.messages import decode, decompressed
from pissa_serve.service.http.tinker.models import fresh_adapter, stored_adapter
from pissa_serve.service.http.tinker.passes import read_pass
from pissa_serve.service.http.tinker.sessions import add_in_flight_sampler, find_session
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tinker_tables import RECIPIENTS_LABEL, RUN_LABEL

router = APIRouter()
Json = dict[str, Any]


@router.post("/create_model")
def create_model(body: bodies.CreateModel, caller: Caller, server: Server) -> Json:
    with server.database.transaction() as session:
        labels = find_session(session, caller, body.session_id).labels
    return _create(server, caller, body, fresh_adapter(server, body, labels))


@router.post("/load_weights")
def load_weights(body: bodies.LoadWeights, caller: Caller, server: Server) -> Json:
    with server.database.transaction() as session:
        find_session(session, caller, body.session_id)
    return _create(server, caller, body, stored_adapter(server, caller, body))


@router.post("/forward_backward")
async def forward_backward(
    request: Request, caller: Caller, server: Server, content_encoding: Annotated[str, Header()] = ""
) -> Json:
    raw, limit = await request.body(), server.settings.max_body_bytes
    message = await run_in_threadpool(lambda: decode("PassRequest", decompressed(raw, content_encoding, limit)))
    async with _turn(server, caller, {"model_id": message.model_id, "seq_id": message.seq_id}) as adapter:
        read = await run_in_threadpool(read_pass, message)
        batch = (ForwardBatch if message.forward_only else BatchRequest)(columns=read.columns, loss=read.loss)
        identity = Identity(seq=message.seq_id, note={"run": message.model_id, "columns": read.widths})
        return _promise(await server.training.run(caller, adapter, batch, identity))


@router.post("/optim_step")
async def optim_step(values: Json, caller: Caller, server: Server) -> Json:
    async with _turn(server, caller, values) as adapter:
        body = validated(bodies.OptimStep, values)
        identity = Identity(seq=body.seq_id, note={"run": body.model_id})
        return _promise(await server.training.step(caller, adapter, body.adam_params.settings(), identity))


@router.post("/save_weights")
async def save_weights(values: Json, caller: Caller, server: Server) -> Json:
    async with _turn(server, caller, values) as adapter:
        body = validated(bodies.SaveWeights, values)
        return await _save(server, caller, adapter, body, {"format": "training", "overwrite": body.overwrite})


@router.post("/save_weights_for_sampler")
async def save_for_sampler(values: Json, caller: Caller, server: Server) -> Json:
    async with _turn(server, caller, values) as adapter:
        body = validated(bodies.SaveForSampler, values)
        if body.kind == "inflight":
            return await run_in_threadpool(_save_in_flight, server, caller, adapter, body)
        return await _save(server, caller, adapter, body, {"format": "sampler"}, sampler=body.sampling_session_seq_id)


@router.post("/save_weights_external")
async def save_external(values: Json, caller: Caller, server: Server) -> Json:
    async with _turn(server, caller, values) as adapter:
        body = validated(bodies.SaveExternal, values)
        recipients = [" ".join(text.split()) for text in body.age_encryption_recipients or ()]
        parse_recipients(recipients)
        labels = {RECIPIENTS_LABEL: "\n".join(recipients)} if recipients else {}
        settings = {"format": "peft", "engine": names.engine_in(body.path), "metadata": labels}
        return await _save(server, caller, adapter, body, settings)


@asynccontextmanager
async def _turn(server: Server, caller: Caller, values: Json) -> AsyncIterator[str]:
    """Gives the adapter's id. The SDK never resends what was refused for good, so that number is used up here."""
    turn = validated(bodies.Turn, values)

    def find_adapter() -> str:
        with server.database.transaction() as session:
            return names.find_run(session, caller, turn.model_id).id

    adapter = await run_in_threadpool(find_adapter)
    try:
        yield adapter
    except PissaError as error:
        if isinstance(error, QuotaError) or not (isinstance(error, TooManyRequestsError) or error.status >= 500):
            with suppress(PissaError):  # the pool closes the gap in time
                await server.training.skip(caller, adapter, Identity(seq=turn.seq_id))
        raise


def _create(server: Server, caller: Caller, body: bodies.NewModel, settings: Json) -> Json:
    run = names.run_name(body.session_id, body.model_seq_id)
    request = validated(AdapterRequest, settings | {"name": run, "metadata": body.user_metadata or {}})
    return _promise(server.adapters.create(caller, request, Identity(key=run, note={"run": run})))


async def _save(
    server: Server, caller: Caller, adapter: str, body: bodies.Save, settings: Json, sampler: int | None = None
) -> Json:
    def check_session() -> None:
        """Any tenant can give an adapter a run's name through /v1, but a run's path is only its own tenant's."""
        with server.database.transaction() as session:
            find_session(session, caller, names.session_of(body.model_id))

    await run_in_threadpool(check_session)
    labels = (body.user_metadata or {}) | settings.get("metadata", {}) | {RUN_LABEL: body.model_id}
    request = validated(
        SaveRequest, settings | {"name": body.path, "ttl_seconds": body.ttl_seconds, "metadata": labels}
    )
    identity = Identity(seq=body.seq_id, note={"run": body.model_id, "sampler": sampler})
    return _promise(await run_in_threadpool(server.adapters.save, caller, adapter, request, identity))


def _save_in_flight(server: Server, caller: Caller, adapter: str, body: bodies.SaveForSampler) -> Json:
    """The sampler's id stands in for a future's. Its samples wait for the weights, and hear if the save has failed."""
    assert body.sampling_session_seq_id is not None
    settings = {"format": "sampler", "name": IN_FLIGHT, "overwrite": True, "metadata": body.user_metadata or {}}
    save = server.adapters.save(caller, adapter, validated(SaveRequest, settings), Identity(seq=body.seq_id))
    return {"request_id": add_in_flight_sampler(server, caller, body.model_id, body.sampling_session_seq_id, save)}


def _promise(row: FutureState) -> Json:
    return {"request_id": row.id}
