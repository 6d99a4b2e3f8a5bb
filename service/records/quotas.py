"""What a tenant holds, against its limits. Call these under the tenant's lock, before adding to it."""

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import QuotaError, TooLargeError, TooManyRequestsError
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.tables import (
    AdapterRow,
    CheckpointRow,
    JobRow,
    PartRow,
    RequestRow,
    ResultSizeRow,
    now,
)
from pissa_serve.service.records.team_tables import UploadRow
from pissa_serve.service.records.tenants import settings_of

_REQUESTS, _PARTS = RequestRow.__table__.c, PartRow.__table__.c
_QUEUED = _REQUESTS.status == "queued", _REQUESTS.tenant == bindparam("tenant")
_UPLOADED = _PARTS.tenant == bindparam("tenant")
QUEUE = (
    select(func.count()).where(*_QUEUED).label("queued_requests"),
    select(func.coalesce(func.sum(_REQUESTS.tokens), 0)).where(*_QUEUED).label("queued_tokens"),
    select(func.coalesce(func.sum(_PARTS.tokens), 0)).where(_UPLOADED).label("uploaded_tokens"),
)
"""Columns for a statement with the parameter `tenant`."""
CANCELLED = select(func.count()).where(_REQUESTS.status == "cancelled", _REQUESTS.tenant == bindparam("tenant"))
_RESULTS = ResultSizeRow.__table__.c
RESULT_BYTES = select(func.coalesce(func.sum(_RESULTS.size), 0)).where(_RESULTS.tenant == bindparam("tenant"))


def stored_bytes(session: Session, tenant: str) -> int:
    """Checkpoints, exports, adapters' snapshots, init jobs' artifacts and uploads."""
    sums = (
        select(func.sum(CheckpointRow.size)).where(CheckpointRow.tenant == tenant, CheckpointRow.kept()),
        select(func.sum(AdapterRow.size)).where(AdapterRow.tenant == tenant, AdapterRow.status != "deleted"),
        select(func.sum(JobRow.size)).where(JobRow.tenant == tenant),
    )
    return sum(int(session.scalar(query) or 0) for query in sums) + _uploaded_bytes(session, tenant)


def _uploaded_bytes(session: Session, tenant: str) -> int:
    kept = UploadRow.tenant == tenant, UploadRow.expires > now()
    return int(session.scalar(select(func.sum(UploadRow.size)).where(*kept)) or 0)


def check_storage(session: Session, settings: Settings, tenant: str, adding: int = 0) -> None:
    settings = settings_of(session, settings, tenant)
    if (stored := stored_bytes(session, tenant)) + max(adding, 1) > settings.max_stored_bytes:
        more = f", and this would add {adding:,}" if adding else ""
        uploaded = _uploaded_bytes(session, tenant)
        passing = f" Uploads take {uploaded:,} bytes until they expire, a day at most after their last use."
        raise QuotaError(
            f"{tenant} stores {stored:,} of its {settings.max_stored_bytes:,} bytes{more}. "
            f"Delete checkpoints, adapters or jobs.{passing if uploaded else ''}"
        )


def adapter_count(session: Session, tenant: str) -> int:
    return session.scalar(select(func.count()).where(AdapterRow.tenant == tenant, AdapterRow.status != "deleted")) or 0


def check_adapters(session: Session, settings: Settings, tenant: str) -> None:
    if (held := adapter_count(session, tenant)) >= settings_of(session, settings, tenant).max_adapters:
        raise QuotaError(
            f"{tenant} has {held:,} adapters, the most that is allowed. Delete one. "
            "`pissa adapters prune` deletes those of Tinker sessions that have ended."
        )


def check_results(settings: Settings, tenant: str, kept: int) -> None:
    if kept >= settings.max_result_bytes:
        raise QuotaError(
            f"The results of {tenant} take {kept:,} of its {settings.max_result_bytes:,} bytes. Each is dropped after "
            f"{settings.result_seconds:g} s. Passes with return_logprobs=False are still accepted."
        )


def check_size(settings: Settings, tokens: int) -> None:
    if tokens > settings.max_queued_tokens:
        raise TooLargeError(f"The request has {tokens:,} tokens. A tenant may queue {settings.max_queued_tokens:,}.")


def check_cancelled(settings: Settings, tenant: str, count: int) -> None:
    """They have given up their room, but their pool holds each until its turn has passed."""
    if count >= 2 * settings.max_queued_requests:
        raise TooManyRequestsError(f"{tenant} has {count:,} cancelled requests whose turn has yet to pass.")


def check_queue(settings: Settings, tenant: str, count: int, held: int, tokens: int) -> None:
    """Whether there is room for `tokens` more, beside `count` requests and `held` tokens."""
    if count >= settings.max_queued_requests or held + tokens > settings.max_queued_tokens:
        raise TooManyRequestsError(
            f"{tenant} has queued {count:,} requests with {held:,} tokens. "
            f"The limits are {settings.max_queued_requests:,} and {settings.max_queued_tokens:,}."
        )
