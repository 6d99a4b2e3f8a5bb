"""Probes. They need no key."""

from fastapi import APIRouter

from pissa_serve.service.api.context import Server

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The API process is alive."""
    return {"status": "ok"}


@router.get("/readyz")
def readyz(server: Server) -> dict[str, str]:
    """The server can take requests."""
    server.database.ping()
    return {"status": "ready"}
