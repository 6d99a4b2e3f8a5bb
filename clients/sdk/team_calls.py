"""The clients' calls on shares and on tenants' limits."""

from typing import Any

from pissa_serve.clients.schemas.base import Page
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.teams import ShareInfo, TenantChange, TenantInfo, TenantList
from pissa_serve.clients.sdk.exchange import ask, segment, send
from pissa_serve.clients.sdk.flows import Flow, Transport, operation
from pissa_serve.clients.sdk.init_job import InitJob
from pissa_serve.clients.sdk.training_calls import TrainingCalls

Shareable = CheckpointInfo | InitJob[Any] | str


class TeamCalls(TrainingCalls[Transport]):
    @operation
    def share(self, record: Shareable, reader: str) -> Flow[ShareInfo]:
        """Let a tenant, or with "*" all, read a checkpoint or a finished init job."""
        return ask(self._transport, ShareInfo, "PUT", _path(record, reader), protocol=2)

    @operation
    def unshare(self, record: Shareable, reader: str) -> Flow[None]:
        """Take one share back. With "*" that is the share with all, and those with single tenants stay."""
        yield from send(self._transport, "DELETE", _path(record, reader), protocol=2)

    @operation
    def list_shares(self) -> Flow[list[ShareInfo]]:
        """What this tenant shares and what is shared with it, newest first."""
        return self._all(Page[ShareInfo], "/v1/shares")

    @operation
    def list_tenants(self) -> Flow[tuple[TenantInfo, ...]]:
        """This tenant's quotas and weight, or for the administrator every tenant's."""
        return (yield from ask(self._transport, TenantList, "GET", "/v1/tenants", protocol=2)).tenants

    @operation
    def set_tenant(self, tenant: str, /, **limits: float | None) -> Flow[TenantInfo]:
        """`limits` are fields of TenantChange. None goes back to the server's setting. For the administrator."""
        body = validated(TenantChange, limits).model_dump(exclude_unset=True)
        return ask(self._transport, TenantInfo, "PATCH", f"/v1/tenants/{segment(tenant)}", json=body, protocol=2)


def _path(record: Shareable, reader: str) -> str:
    return f"/v1/shares/{segment(record if isinstance(record, str) else record.id)}/{segment(reader)}"
