"""What a route can ask for."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from pissa_serve.clients.errors import ForbiddenError
from pissa_serve.service.jobs.control import InitJobs
from pissa_serve.service.principal import Principal
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.keys import Keys


@dataclass(frozen=True)
class Services:
    database: Database
    keys: Keys
    init_jobs: InitJobs


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _caller(request: Request) -> Principal:
    principal: Principal = request.state.principal
    return principal


Server = Annotated[Services, Depends(_services)]
Caller = Annotated[Principal, Depends(_caller)]


async def administrator_only(caller: Caller) -> None:
    if not caller.is_admin:
        raise ForbiddenError("This needs the administrator's key.")
