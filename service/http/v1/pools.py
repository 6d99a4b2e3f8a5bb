"""/v1/pools. A pool's name, slashes and all, stands for its id."""

from fastapi import APIRouter, Depends

from pissa_serve.clients.schemas.keys import Tenant
from pissa_serve.clients.schemas.pools import PoolInfo, PoolList, PoolRequest
from pissa_serve.service.http.context import Caller, Server, administrator_only

router = APIRouter(prefix="/pools", tags=["pools"])


@router.get("")
def list_pools(caller: Caller, server: Server) -> PoolList:
    return PoolList(pools=server.pools.all(caller))


@router.post("", status_code=202, dependencies=[Depends(administrator_only)])
def start_pool(request: PoolRequest, caller: Caller, server: Server) -> PoolInfo:
    """Start a pool, now and at every later start of the server. For the administrator."""
    return server.pools.start(caller, request)


@router.delete("/{pool_id:path}/pauses/{tenant}", dependencies=[Depends(administrator_only)])
def end_pause(pool_id: str, tenant: Tenant, caller: Caller, server: Server) -> PoolInfo:
    """Run a paused tenant's requests again. For the administrator."""
    return server.pools.resume(caller, pool_id, tenant)


@router.get("/{pool_id:path}")
def get_pool(pool_id: str, caller: Caller, server: Server) -> PoolInfo:
    return server.pools.get(caller, pool_id)


@router.delete("/{pool_id:path}", dependencies=[Depends(administrator_only)])
def stop_pool(pool_id: str, caller: Caller, server: Server) -> PoolInfo:
    """Free a pool's ranks. Its adapters and queued requests are kept. For the administrator."""
    return server.pools.stop(caller, pool_id)
