"""Probes. They need no key."""

from fastapi import APIRouter

from pissa_serve.service.http.context import Server

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The API process is alive."""
    return {"status": "ok"}


@router.get("/readyz")
def readyz(server: Server) -> dict[str, str]:
    """The API can write to its database, and every pool is up."""
    server.pools.check_ready()
    return {"status": "ready"}
