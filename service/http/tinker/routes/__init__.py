"""The routes that the Tinker SDK calls. Their contract is the SDK's, so they stay out of the OpenAPI schema."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends

from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError, QuotaError
from pissa_serve.service.http.tinker.routes import checkpoints, downloads, futures, runs, sampling, sessions, training

PREFIX = "/api/v1"
ROUTERS = tuple(module.router for module in (sessions, training, sampling, futures, runs, checkpoints, downloads))


async def _final_refusals() -> AsyncIterator[None]:
    """The SDK would resend a 409 or a 429 for minutes, and these two cannot pass by waiting."""
    try:
        yield
    except (ConflictError, QuotaError) as error:
        raise InvalidRequestError(str(error)) from None


def _unsupported(route: str) -> None:
    raise NotFoundError(f"The Tinker route {route[:200]!r} is not supported by pissa-serve.")


def tinker_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for each in ROUTERS:
        router.include_router(each, prefix=PREFIX, dependencies=[Depends(_final_refusals)])
    router.add_api_route(PREFIX + "/{route:path}", _unsupported, methods=["GET", "POST", "PUT", "DELETE"])
    router.include_router(downloads.public_router)
    return router
