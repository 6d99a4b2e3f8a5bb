"""What tenants have used."""

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer


class Work(Answer):
    """Only requests that succeeded count, each once."""

    trained_tokens: int = Field(0, description="In forward_backward.")
    forward_tokens: int = 0
    prompt_tokens: int = Field(0, description="Once for each sampling request, however many samples share it.")
    sampled_tokens: int = 0
    jobs: int = Field(0, description="Init jobs that ran and have ended, in any way.")
    job_seconds: float = Field(0, description="The wall time of all their attempts.")


class TenantUsage(Work):
    tenant: str
    adapters: int = Field(description="Now, whatever the period.")
    stored_bytes: int = Field(description="Now, whatever the period.")
    result_bytes: int = Field(0, description="Of the passes' and samples' results that are still kept.")


class Usage(Answer):
    caller: str = Field(description="The tenant whose key asked.")
    tenants: tuple[TenantUsage, ...] = Field(description="The caller alone; for the administrator, all.")
