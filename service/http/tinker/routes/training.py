"""A training client's requests. Each is answered with the id of a future, and notes what its result will need."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request

from pissa_serve.clients.errors import PissaError, QuotaError, TooManyRequestsError
from pissa_serve.clients.schemas.adapters import AdapterRequest
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.training import ForwardRequest, PassRequest
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.tinker import bodies, names
from pissa_serve.service.http.tinker.encryption import parse_recipients
from pissa_serve.service.http.tinker.messages import decode, decompressed
from pissa_serve.service.http.tinker.models import fresh_adapter, stored_adapter
from pissa_serve.service.http.tinker.passes import read_pass
from pissa_serve.service.http.tinker.sessions import find_session
from pissa_serve.service.operations.intake import Identity
from pissa_serve.service.records.tables import RequestRow

router = APIRouter()
Json = dict[str, Any]


async def _raw(request: Request) -> bytes:
    return await request.body()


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
def forward_backward(
    raw: Annotated[bytes, Depends(_raw)],
    caller: Caller,
    server: Server,
    content_encoding: Annotated[str, Header()] = "",
) -> Json:
    message = decode("PassRequest", decompressed(raw, content_encoding, server.settings.max_body_bytes))
    with _turn(server, caller, {"model_id": message.model_id, "seq_id": message.seq_id}) as adapter:
        read = read_pass(message)
        request = validated(
            ForwardRequest if message.forward_only else PassRequest, {"data": read.data, "loss": read.loss}
        )
        identity = Identity(seq=message.seq_id, note={"run": message.model_id, "columns": read.columns})
        return _promise(server.adapters.run(caller, adapter, request, identity))


@router.post("/optim_step")
def optim_step(values: Json, caller: Caller, server: Server) -> Json:
    with _turn(server, caller, values) as adapter:
        body = validated(bodies.OptimStep, values)
        identity = Identity(seq=body.seq_id, note={"run": body.model_id})
        return _promise(server.adapters.step(caller, adapter, body.adam_params.settings(), identity))


@router.post("/save_weights")
def save_weights(values: Json, caller: Caller, server: Server) -> Json:
    with _turn(server, caller, values) as adapter:
        body = validated(bodies.SaveWeights, values)
        return _save(server, caller, adapter, body, {"format": "training", "overwrite": body.overwrite})


@router.post("/save_weights_for_sampler")
def save_for_sampler(values: Json, caller: Caller, server: Server) -> Json:
    with _turn(server, caller, values) as adapter:
        body = validated(bodies.SaveForSampler, values)
        return _save(server, caller, adapter, body, {"format": "sampler"}, sampler=body.sampling_session_seq_id)


@router.post("/save_weights_external")
def save_external(values: Json, caller: Caller, server: Server) -> Json:
    with _turn(server, caller, values) as adapter:
        body = validated(bodies.SaveExternal, values)
        recipients = [" ".join(text.split()) for text in body.age_encryption_recipients or ()]
        parse_recipients(recipients)
        labels = {names.RECIPIENTS_LABEL: "\n".join(recipients)} if recipients else {}
        return _save(server, caller, adapter, body, {"format": "peft", "metadata": labels})


@contextmanager
def _turn(server: Server, caller: Caller, values: Json) -> Iterator[str]:
    """Gives the adapter's id. The SDK never resends what was refused for good, so that number is used up here."""
    turn = validated(bodies.Turn, values)
    with server.database.transaction() as session:
        adapter = names.find_run(session, caller, turn.model_id).id
    try:
        yield adapter
    except PissaError as error:
        if isinstance(error, QuotaError) or not (isinstance(error, TooManyRequestsError) or error.status >= 500):
            with suppress(PissaError):  # the pool closes the gap in time
                server.adapters.skip(caller, adapter, turn.seq_id)
        raise


def _create(server: Server, caller: Caller, body: bodies.NewModel, settings: Json) -> Json:
    run = names.run_name(body.session_id, body.model_seq_id)
    request = validated(AdapterRequest, settings | {"name": run, "metadata": body.user_metadata or {}})
    return _promise(server.adapters.create(caller, request, Identity(key=run, note={"run": run})))


def _save(
    server: Server, caller: Caller, adapter: str, body: bodies.Save, settings: Json, sampler: int | None = None
) -> Json:
    labels = (body.user_metadata or {}) | settings.get("metadata", {}) | {names.RUN_LABEL: body.model_id}
    request = validated(
        SaveRequest, settings | {"name": body.path, "ttl_seconds": body.ttl_seconds, "metadata": labels}
    )
    identity = Identity(seq=body.seq_id, note={"run": body.model_id, "sampler": sampler})
    return _promise(server.adapters.save(caller, adapter, request, identity))


def _promise(row: RequestRow) -> Json:
    return {"request_id": row.id}
