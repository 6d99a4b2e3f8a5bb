"""/v1/usage."""

from datetime import date

from fastapi import APIRouter

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.usage import Usage
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.records import usage

router = APIRouter(prefix="/usage", tags=["usage"])


@router.get("")
def get_usage(caller: Caller, server: Server, since: date | None = None, until: date | None = None) -> Usage:
    """The work done on the days from `since` to `until`, both included, in UTC. By default, all of it."""
    if (since := since or date.min) > (until := until or date.max):
        raise InvalidRequestError("since is later than until.")
    with server.database.transaction() as session:
        return usage.report(session, caller, since, until)
