"""Puts the service's parts and routes together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.problems import ErrorAnswer
from pissa_serve.service.api import health, init_jobs, keys
from pissa_serve.service.api.context import Services
from pissa_serve.service.api.failures import answer_failures_as_json
from pissa_serve.service.api.gate import Gate
from pissa_serve.service.jobs.control import InitJobs
from pissa_serve.service.jobs.dispatcher import Dispatcher
from pissa_serve.service.jobs.planner import Planner
from pissa_serve.service.jobs.ray_jobs import RayJobs
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.jobs import JobRecords
from pissa_serve.service.records.keys import Keys
from pissa_serve.service.settings import Settings

PUBLIC_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})


def build_app(settings: Settings) -> FastAPI:
    """For a process that is connected to Ray, over a database that has been migrated."""
    if settings.api_key is None:
        raise InvalidRequestError("The API needs an administrator's key: set PISSA_API_KEY.")
    database = Database(settings)
    records, planner, ray_jobs = JobRecords(database), Planner(), RayJobs()
    services = Services(database, Keys(database, settings.api_key), InitJobs(settings, records, planner, ray_jobs))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with Dispatcher(records, ray_jobs, settings.max_job_attempts).running():
            yield

    app = FastAPI(
        title="pissa-serve",
        version=version("pissa-serve"),
        summary="PiSSA initialization and adapter training on Ray and Megatron.",
        lifespan=lifespan,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.services = services
    answer_failures_as_json(app)
    app.add_middleware(Gate, keys=services.keys, public=PUBLIC_PATHS, max_body_bytes=settings.max_body_bytes)

    v1 = APIRouter(
        prefix="/v1",
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the schema; the gate does the checking
        responses={status: {"model": ErrorAnswer} for status in ("4XX", "5XX")},
    )
    v1.include_router(init_jobs.router)
    v1.include_router(keys.router)
    app.include_router(v1)
    app.include_router(health.router)
    return app
