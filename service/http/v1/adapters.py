"""/v1/adapters. A 202 names the future that will hold the outcome."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Path, Query

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.adapters import AdapterInfo, AdapterRequest, History, LoadRequest
from pissa_serve.clients.schemas.base import Name, Page
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.columns import BatchRequest, ForwardBatch, TrainStepBatch
from pissa_serve.clients.schemas.futures import MAX_SEQ, Receipt
from pissa_serve.clients.schemas.training import ForwardRequest, PassRequest, StepRequest, TrainStepRequest
from pissa_serve.service.http.context import Caller, IdempotencyKey, Limit, Server
from pissa_serve.service.http.v1.wire import binary_body
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.tinker_tables import RUN_LABEL
from pissa_serve.service.records.views import receipt

router = APIRouter(prefix="/adapters", tags=["adapters"])


async def _identity(
    idempotency_key: IdempotencyKey = None,
    seq: Annotated[int | None, Query(ge=1, le=MAX_SEQ, description="Its place in the adapter's order.")] = None,
) -> Identity:
    return Identity(idempotency_key, seq)


async def _adapter_id(
    adapter_id: Annotated[str, Path(description="Its id or its name.")], caller: Caller, server: Server
) -> str:
    return await server.adapters.identify(caller, unquote(adapter_id))


Ordered = Annotated[Identity, Depends(_identity)]
AdapterId = Annotated[str, Depends(_adapter_id)]


@router.post("", status_code=202)
def create_adapter(
    request: AdapterRequest, caller: Caller, server: Server, idempotency_key: IdempotencyKey = None
) -> Receipt:
    """The answer's `adapter` is the new id, which takes requests at once. The result is the adapter."""
    return receipt(server.adapters.create(caller, request, Identity(idempotency_key)))


@router.get("")
def list_adapters(
    caller: Caller, server: Server, name: Name | None = None, limit: Limit = 50, after: str | None = None
) -> Page[AdapterInfo]:
    return server.adapters.page(caller, name, limit, after)


@router.get("/{adapter_id}")
def get_adapter(adapter: AdapterId, caller: Caller, server: Server) -> AdapterInfo:
    return server.adapters.get(caller, adapter)


@router.get("/{adapter_id}/history")
def get_adapter_history(adapter: AdapterId, caller: Caller, server: Server) -> History:
    """The loss and gradient norm of its recent steps."""
    return server.adapters.history(caller, adapter)


@router.delete("/{adapter_id}", status_code=202)
def delete_adapter(
    adapter: AdapterId, caller: Caller, server: Server, idempotency_key: IdempotencyKey = None
) -> Receipt:
    """Delete it after the requests already accepted. Its checkpoints stay."""
    return receipt(server.adapters.delete(caller, adapter, Identity(idempotency_key)))


@router.post("/{adapter_id}/forward", status_code=202, openapi_extra=binary_body(ForwardBatch))
async def forward(
    adapter: AdapterId, request: ForwardRequest, caller: Caller, server: Server, identity: Ordered
) -> Receipt:
    """The result is the loss and each target's log-probability."""
    return receipt(await server.training.run(caller, adapter, request, identity))


@router.post("/{adapter_id}/forward-backward", status_code=202, openapi_extra=binary_body(BatchRequest))
async def forward_backward(
    adapter: AdapterId, request: PassRequest, caller: Caller, server: Server, identity: Ordered
) -> Receipt:
    """As `forward`, and the loss's gradient is added to the pending one."""
    return receipt(await server.training.run(caller, adapter, request, identity))


@router.post("/{adapter_id}/optim-step", status_code=202)
async def optim_step(
    adapter: AdapterId, request: StepRequest, caller: Caller, server: Server, identity: Ordered
) -> Receipt:
    """Apply the pending gradient with AdamW. The result is its norm and the step count."""
    return receipt(await server.training.step(caller, adapter, request, identity))


@router.post("/{adapter_id}/train-step", status_code=202, openapi_extra=binary_body(TrainStepBatch))
async def train_step(
    adapter: AdapterId, request: TrainStepRequest, caller: Caller, server: Server, identity: Ordered
) -> Receipt:
    """A `forward-backward` and its `optim-step`, all or nothing. The result has the fields of both."""
    return receipt(await server.training.run(caller, adapter, request, identity))


@router.post("/{adapter_id}/missing-pass", status_code=204)
async def report_missing_pass(adapter: AdapterId, caller: Caller, server: Server, identity: Ordered) -> None:
    """Stands in for a `forward-backward` that was refused or never sent, so that a strict step knows of it."""
    await server.training.skip(caller, adapter, identity)


@router.post("/{adapter_id}/save", status_code=202)
def save_adapter(
    adapter: AdapterId, request: SaveRequest, caller: Caller, server: Server, identity: Ordered
) -> Receipt:
    """Write a checkpoint or an export, while training goes on. The result describes it."""
    if RUN_LABEL in request.metadata:  # once shared, it would pass for that run's
        raise InvalidRequestError(f"The metadata key {RUN_LABEL} is reserved.")
    return receipt(server.adapters.save(caller, adapter, request, identity))


@router.post("/{adapter_id}/load", status_code=202)
def load_adapter(
    adapter: AdapterId, request: LoadRequest, caller: Caller, server: Server, identity: Ordered
) -> Receipt:
    """Replace the adapter's state with stored weights of the same shape. The result is the adapter."""
    return receipt(server.adapters.load(caller, adapter, request, identity))
