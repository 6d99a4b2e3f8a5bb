"""/v1/pools."""

from fastapi import APIRouter, Depends

from pissa_serve.clients.schemas.pools import PoolInfo, PoolList, PoolRequest
from pissa_serve.service.http.context import Caller, Server, administrator_only

router = APIRouter(prefix="/pools", tags=["pools"])


@router.get("")
def list_pools(server: Server) -> PoolList:
    return PoolList(pools=server.pools.all())


@router.post("", status_code=202, dependencies=[Depends(administrator_only)])
def start_pool(request: PoolRequest, caller: Caller, server: Server) -> PoolInfo:
    """Start a pool, now and at every later start of the server. For the administrator."""
    return server.pools.start(caller, request)


@router.get("/{pool_id}")
def get_pool(pool_id: str, server: Server) -> PoolInfo:
    return server.pools.get(pool_id)


@router.delete("/{pool_id}", dependencies=[Depends(administrator_only)])
def stop_pool(pool_id: str, server: Server) -> PoolInfo:
    """Free a pool's ranks. Its adapters and queued requests are kept. For the administrator."""
    return server.pools.stop(pool_id)
