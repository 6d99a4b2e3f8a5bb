"""/v1/tenants."""

from fastapi import APIRouter, Depends

from pissa_serve.clients.schemas.keys import Tenant
from pissa_serve.clients.schemas.teams import TenantChange, TenantInfo, TenantList
from pissa_serve.service.http.context import Caller, Server, administrator_only
from pissa_serve.service.records import tenants

router = APIRouter(prefix="/tenants", tags=["tenants"])


@router.get("")
def list_tenants(caller: Caller, server: Server) -> TenantList:
    """Their quotas and scheduling weights."""
    with server.database.transaction() as session:
        known = tenants.known_to(session, caller)
        return TenantList(tenants=tuple(tenants.describe(session, server.settings, tenant) for tenant in known))


@router.patch("/{tenant}", dependencies=[Depends(administrator_only)])
def change_tenant(tenant: Tenant, request: TenantChange, server: Server) -> TenantInfo:
    """It holds from the next request on. What the tenant has already stays. For the administrator."""
    with server.database.locked(tenant) as session:
        tenants.change(session, tenant, request)
        return tenants.describe(session, server.settings, tenant)
