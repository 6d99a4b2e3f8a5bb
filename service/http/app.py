"""Puts the service's parts and routes together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.problems import ErrorAnswer
from pissa_serve.service.base.background import repeating
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.http import health, metrics
from pissa_serve.service.http.addresses import Addresses
from pissa_serve.service.http.console import routes as console
from pissa_serve.service.http.context import Services
from pissa_serve.service.http.failures import answer_failures_as_json
from pissa_serve.service.http.gate import Gate
from pissa_serve.service.http.openai import routes as openai
from pissa_serve.service.http.request_log import RequestLog
from pissa_serve.service.http.tinker.routes import tinker_router
from pissa_serve.service.http.tinker.routes.downloads import LINKS
from pissa_serve.service.http.tinker.sessions import tend_sessions
from pissa_serve.service.http.v1 import (
    adapters,
    batches,
    checkpoints,
    futures,
    init_jobs,
    keys,
    pools,
    samples,
    shares,
    tenants,
    uploads,
    usage,
)
from pissa_serve.service.http.v1.binary import binary_routes
from pissa_serve.service.jobs.control import InitJobs
from pissa_serve.service.jobs.dispatcher import Dispatcher
from pissa_serve.service.jobs.planner import Planner
from pissa_serve.service.jobs.ray_jobs import RayJobs
from pissa_serve.service.operations.adapters import Adapters
from pissa_serve.service.operations.batches import UploadedBatches
from pissa_serve.service.operations.checkpoints import Checkpoints
from pissa_serve.service.operations.completions import Completions
from pissa_serve.service.operations.futures import Futures
from pissa_serve.service.operations.intake import Intake
from pissa_serve.service.operations.janitor import sweep
from pissa_serve.service.operations.metrics import Metrics
from pissa_serve.service.operations.models import Models
from pissa_serve.service.operations.pools import Pools
from pissa_serve.service.operations.samples import Samples
from pissa_serve.service.operations.shares import Shares
from pissa_serve.service.operations.streams import Streams
from pissa_serve.service.operations.text.workers import TextWorkers
from pissa_serve.service.operations.training import Training
from pissa_serve.service.operations.uploads import Uploads
from pissa_serve.service.operations.watch import Watch
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.jobs import JobRecords
from pissa_serve.service.records.keys import Keys

PUBLIC_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json", *console.FILES})


def build_app(settings: Settings) -> FastAPI:
    """For a process that is connected to Ray, over a database that has been migrated."""
    if settings.api_key is None:
        raise InvalidRequestError("The API needs an administrator's key: set PISSA_API_KEY.")
    database = Database(settings)
    records, planner, ray_jobs = JobRecords(settings, database), Planner(), RayJobs()
    coordinators = Coordinators(settings)
    watch, parts = Watch(settings, coordinators), UploadedBatches(settings, database)
    intake = Intake(settings, database, coordinators, watch)
    adapter_calls, sample_calls = Adapters(settings, database, intake, coordinators), Samples(settings, intake)
    waits, text_workers = Futures(database, coordinators, watch), TextWorkers()
    models = Models(database, adapter_calls, waits)
    services = Services(
        settings,
        database,
        Keys(database, settings.api_key),
        InitJobs(settings, records, planner, ray_jobs),
        Pools(settings, database, coordinators, planner.read_whole_model),
        adapter_calls,
        Training(intake, parts),
        parts,
        Checkpoints(settings, database),
        sample_calls,
        waits,
        Metrics(database, coordinators),
        models,
        Completions(models, Streams(database, sample_calls, waits, coordinators), text_workers),
        Shares(database),
        Uploads(settings, database),
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with (
            Dispatcher(records, ray_jobs).running(),
            repeating("supervisor", 0.5, lambda: coordinators.supervise(services.pools.records.all())),
            repeating("janitor", min(10, settings.result_seconds), lambda: sweep(settings, database)),
            repeating("tokenizers' keeper", 10, lambda: text_workers.keep(services.pools.records.all())),
            repeating("session keeper", 5, lambda: tend_sessions(services)),
        ):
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
    app.add_middleware(Addresses)
    app.add_middleware(
        Gate, keys=services.keys, public=PUBLIC_PATHS, links=LINKS, max_body_bytes=settings.max_body_bytes
    )
    app.add_middleware(RequestLog)

    app.router.routes[:0] = binary_routes(services)
    v1 = APIRouter(
        prefix="/v1",
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the schema; the gate does the checking
        responses={status: {"model": ErrorAnswer} for status in ("4XX", "5XX")},
    )
    work = (init_jobs, pools, adapters, batches, futures, samples, checkpoints, uploads)
    for routes in (*work, shares, tenants, keys, usage, openai):
        v1.include_router(routes.router)
    app.include_router(v1)
    app.include_router(tinker_router())
    for routes in (health, metrics, console):
        app.include_router(routes.router)
    return app
