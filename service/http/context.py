"""What a route can ask for."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Query, Request

from pissa_serve.clients.errors import ForbiddenError
from pissa_serve.clients.schemas.jobs import MAX_PAGE
from pissa_serve.clients.schemas.keys import KEY_PATTERN
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.jobs.control import InitJobs
from pissa_serve.service.operations.adapters import Adapters
from pissa_serve.service.operations.batches import UploadedBatches
from pissa_serve.service.operations.checkpoints import Checkpoints
from pissa_serve.service.operations.completions import Completions
from pissa_serve.service.operations.futures import Futures
from pissa_serve.service.operations.metrics import Metrics
from pissa_serve.service.operations.models import Models
from pissa_serve.service.operations.pools import Pools
from pissa_serve.service.operations.samples import Samples
from pissa_serve.service.operations.shares import Shares
from pissa_serve.service.operations.training import Training
from pissa_serve.service.operations.uploads import Uploads
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.keys import Keys


@dataclass(frozen=True)
class Services:
    settings: Settings
    database: Database
    keys: Keys
    init_jobs: InitJobs
    pools: Pools
    adapters: Adapters
    training: Training
    batches: UploadedBatches
    checkpoints: Checkpoints
    samples: Samples
    futures: Futures
    metrics: Metrics
    models: Models
    completions: Completions
    shares: Shares
    uploads: Uploads


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _caller(request: Request) -> Principal:
    principal: Principal = request.state.principal
    return principal


Server = Annotated[Services, Depends(_services)]
Caller = Annotated[Principal, Depends(_caller)]
IdempotencyKey = Annotated[str | None, Header(pattern=KEY_PATTERN)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]


async def administrator_only(caller: Caller) -> None:
    if not caller.is_admin:
        raise ForbiddenError("This needs the administrator's key.")
