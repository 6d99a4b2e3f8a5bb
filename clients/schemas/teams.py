"""What tenants share with each other, and each one's limits."""

from datetime import datetime
from typing import Annotated

from pydantic import Field, StringConstraints

from pissa_serve.clients.schemas.base import Answer, Schema

EVERYBODY = "*"
Reader = Annotated[str, StringConstraints(pattern=r"^(\*|[a-z0-9][a-z0-9_-]{0,62})$")]
"""A tenant, or `EVERYBODY`."""
Count = Annotated[int, Field(ge=1, lt=2**63)]


class ShareInfo(Answer):
    record: str = Field(description="The id of a checkpoint or an init job.")
    tenant: str = Field(description="Its owner.")
    reader: str = Field(description="A tenant, or * for all.")
    created: datetime


class TenantChange(Schema):
    """A field that is left out stays as it is. Null goes back to the server's setting."""

    max_adapters: Count | None = None
    max_stored_bytes: Count | None = None
    max_result_bytes: Count | None = None
    max_queued_tokens: Count | None = None
    max_queued_requests: Count | None = None
    max_unfinished_jobs: Count | None = None
    weight: float | None = Field(None, ge=0.01, le=100, description="Its share of a busy pool, beside others' 1.")


class TenantInfo(Answer):
    """The values that are in force."""

    tenant: str
    max_adapters: int
    max_stored_bytes: int
    max_result_bytes: int
    max_queued_tokens: int
    max_queued_requests: int
    max_unfinished_jobs: int
    weight: float
    changed: tuple[str, ...] = Field(description="Those that were set for this tenant.")


class TenantList(Answer):
    tenants: tuple[TenantInfo, ...] = Field(description="The caller alone; for the administrator, all.")
