"""/v1/shares."""

from urllib.parse import unquote

from fastapi import APIRouter

from pissa_serve.clients.schemas.base import Page
from pissa_serve.clients.schemas.teams import Reader, ShareInfo
from pissa_serve.service.http.context import Caller, Limit, Server

router = APIRouter(prefix="/shares", tags=["shares"])


@router.get("")
def list_shares(caller: Caller, server: Server, limit: Limit = 50, after: str | None = None) -> Page[ShareInfo]:
    """What the caller shares, and what is shared with it."""
    return server.shares.page(caller, limit, after)


@router.put("/{record}/{reader}")
def share(record: str, reader: Reader, caller: Caller, server: Server) -> ShareInfo:
    """Let a tenant, or with * all, read a checkpoint or a finished init job."""
    return server.shares.grant(caller, unquote(record), reader)


@router.delete("/{record}/{reader}", status_code=204)
def unshare(record: str, reader: Reader, caller: Caller, server: Server) -> None:
    server.shares.withdraw(caller, unquote(record), reader)
