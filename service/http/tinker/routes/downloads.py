"""Tinker's clients download without their key, so each file gets a secret URL that expires."""

import hashlib
import secrets
from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import func, select

from pissa_serve.clients.errors import InvalidRequestError, NotFoundError, TooManyRequestsError
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.downloads import object_response
from pissa_serve.service.http.tinker import encryption
from pissa_serve.service.http.tinker.routes.checkpoints import ONE, Named
from pissa_serve.service.records.tables import now
from pissa_serve.service.records.tinker_tables import RECIPIENTS_LABEL, LinkRow

LINKS = "/downloads/"
LIFETIME = timedelta(minutes=30)
"""Clients ask for new URLs when five minutes are left."""
MAX_LINKS = 10_000

router, public_router = APIRouter(), APIRouter()


@router.get(f"{ONE}/external_weights_urls")
def download_urls(row: Named, request: Request, caller: Caller, server: Server) -> dict[str, Any]:
    if row.format != "peft":
        raise InvalidRequestError("Only external_weights have download URLs. Make them with save_weights_external.")
    tokens, expires = {path: secrets.token_urlsafe(32) for path in row.files}, now() + LIFETIME
    tenant = caller.tenant  # who must still be allowed to read it at the download
    with server.database.locked(tenant) as session:
        if (session.scalar(select(func.count()).where(LinkRow.tenant == tenant)) or 0) + len(tokens) > MAX_LINKS:
            raise TooManyRequestsError(f"{tenant} may have {MAX_LINKS:,} download URLs that have not expired.")
        for path, token in tokens.items():
            session.add(LinkRow(id=_digest(token), tenant=tenant, checkpoint=row.id, path=path, expires=expires))
    base = str(request.base_url).rstrip("/")
    suffix = encryption.SUFFIX if RECIPIENTS_LABEL in row.labels else ""
    return {"urls": {path + suffix: base + LINKS + token for path, token in tokens.items()}, "expires": expires}


@public_router.get(LINKS + "{token}")
def download(token: str, server: Server, span: Annotated[str, Header(alias="Range")] = "") -> Response:
    with server.database.transaction() as session:
        link = session.scalar(select(LinkRow).where(LinkRow.id == _digest(token), LinkRow.expires > now()))
    if link is None:
        raise NotFoundError("This URL is wrong or has expired. Ask for a new one.")
    owner = Principal(link.tenant)
    store = server.checkpoints.store_with(owner, link.checkpoint, link.path)
    if recipients := server.checkpoints.get(owner, link.checkpoint).metadata.get(RECIPIENTS_LABEL):
        size, chunks = encryption.encrypted(store, link.path, recipients.splitlines())
        return StreamingResponse(chunks, 200, {"Content-Length": str(size)}, "application/octet-stream")
    return object_response(store, link.path, span)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
