"""/v1/samples."""

from fastapi import APIRouter

from pissa_serve.clients.schemas.futures import Receipt
from pissa_serve.clients.schemas.sampling import SamplingRequest
from pissa_serve.service.http.context import Caller, IdempotencyKey, Server
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.views import receipt

router = APIRouter(prefix="/samples", tags=["sampling"])


@router.post("", status_code=202)
async def sample(
    request: SamplingRequest, caller: Caller, server: Server, idempotency_key: IdempotencyKey = None
) -> Receipt:
    """Sample from a pool's base, or from a checkpoint of an adapter. The answer names a future."""
    return receipt(await server.samples.submit(caller, request, Identity(idempotency_key)))
