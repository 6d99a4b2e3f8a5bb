"""/v1/keys: for the administrator."""

from fastapi import APIRouter, Depends

from pissa_serve.clients.schemas.keys import KeyInfo, KeyList, KeyRequest, NewKey
from pissa_serve.service.http.context import Caller, Server, administrator_only

router = APIRouter(prefix="/keys", tags=["keys"], dependencies=[Depends(administrator_only)])


@router.post("", status_code=201)
def create_key(request: KeyRequest, server: Server) -> NewKey:
    """Make a key for a tenant. Its secret is in this answer and nowhere else."""
    return server.keys.create(request.tenant)


@router.get("")
def list_keys(caller: Caller, server: Server) -> KeyList:
    return KeyList(keys=server.keys.list(caller))


@router.delete("/{key_id}")
def revoke_key(key_id: str, caller: Caller, server: Server) -> KeyInfo:
    """Stop a key from working. The tenant's jobs and artifacts stay."""
    return server.keys.revoke(caller, key_id)
