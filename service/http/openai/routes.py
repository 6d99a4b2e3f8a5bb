"""/v1/models, /v1/completions and /v1/chat/completions."""

from fnmatch import fnmatchcase
from typing import Annotated

from fastapi import APIRouter, Path, Response
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import Location
from pissa_serve.clients.schemas.models import ModelCard, ModelList
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.http.context import Caller, Server, Services
from pissa_serve.service.http.openai.answer import Answer
from pissa_serve.service.http.openai.bodies import ChatBody, CompletionBody, SamplingBody
from pissa_serve.service.http.openai.choices import ChatForm, Form, TextForm
from pissa_serve.service.http.openai.translation import read_chat, read_completion
from pissa_serve.service.http.tinker import names
from pissa_serve.service.operations.completions import Deliver, Used, Wanted
from pissa_serve.service.operations.models import Model
from pissa_serve.service.records.tables import AdapterRow

router = APIRouter(tags=["OpenAI's protocol"])


@router.get("/models")
def list_models(caller: Caller, server: Server) -> ModelList:
    """The pools' bases, and the caller's adapters and checkpoints."""
    return ModelList(data=[_card(model) for model in server.models.all(caller) if not _is_run(model)])


@router.get("/models/{model:path}")
def get_model(model: Annotated[Location, Path()], caller: Caller, server: Server) -> ModelCard:
    return _card(_find(server, caller, model))


@router.post("/completions")
async def create_completion(body: CompletionBody, caller: Caller, server: Server) -> Response:
    return _answer(server, caller, body, read_completion(body), TextForm())


@router.post("/chat/completions")
async def create_chat_completion(body: ChatBody, caller: Caller, server: Server) -> Response:
    return _answer(server, caller, body, read_chat(body), ChatForm())


def _answer(server: Services, caller: Principal, body: SamplingBody, wanted: Wanted, form: Form) -> Answer:
    async def complete(deliver: Deliver) -> Used:
        model = await run_in_threadpool(_find, server, caller, body.model)
        return await server.completions.complete(caller, model, wanted, deliver)

    return Answer(body, form, complete)


def _find(server: Services, caller: Principal, name: str) -> Model:
    known_as = name
    if name.startswith("tinker://"):
        with server.database.transaction() as session:
            known_as = names.find_checkpoint(session, caller, name).id
    model = server.models.find(caller, known_as)
    if _is_run(model):
        raise InvalidRequestError(
            "model: a Tinker run numbers its own requests, so nobody else can have it copied. "
            "Give the path that save_weights_for_sampler returns."
        )
    return model._replace(name=name)


def _is_run(model: Model) -> bool:
    name = model.weights.name if isinstance(model.weights, AdapterRow) else None
    return fnmatchcase(name or "", names.run_name("session-*", "*"))


def _card(model: Model) -> ModelCard:
    row = model.weights or model.pool
    return ModelCard(
        id=model.name if model.weights else model.pool.name,
        created=int(row.created.timestamp()),
        owned_by=row.tenant,
        parent=model.pool.name if model.weights else None,
        max_model_len=model.pool.settings["max_sequence_tokens"],
    )
