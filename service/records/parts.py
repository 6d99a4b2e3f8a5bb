"""The parts of batches that are too large for one body, until a pass names them."""

from datetime import timedelta

import msgpack
from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, tuple_, update

from pissa_serve.clients.errors import TooLargeError, TooManyRequestsError
from pissa_serve.clients.schemas.columns import MAX_PARTS, Columns
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import quotas
from pissa_serve.service.records.tables import PartRow, now
from pissa_serve.service.records.tenants import settings_of

ABANDONED_AFTER = timedelta(hours=1)
IN_THE_WAY_AFTER = timedelta(minutes=5)
"""Well within the SDK's patience, so that a client that was killed in mid-upload does not lock out its successor."""
MAX_TENANT_PARTS = 2 * MAX_PARTS
MAX_TOKEN_ROUTING = 2048
"""In bytes. Parts count towards the quota by their tokens, and their pool is not known yet."""


def put(connection: Connection, settings: Settings, tenant: str, batch: str, number: int, part: Columns) -> None:
    """Call it under the tenant's lock. A part with the same number is replaced."""
    if part.widths.get("routing", 0) > MAX_TOKEN_ROUTING:
        raise TooLargeError(f"A token's routing has more than {MAX_TOKEN_ROUTING:,} bytes, which no model's has.")
    connection.execute(delete(PartRow).filter_by(tenant=tenant, batch=batch, number=number))
    _check_room(connection, settings_of(connection, settings, tenant), tenant, batch, part.size)
    row = {"tenant": tenant, "batch": batch, "number": number, "tokens": part.size}
    connection.execute(insert(PartRow), row | {"columns": msgpack.packb(part.model_dump())})


def read(connection: Connection, tenant: str, batch: str) -> dict[int, Columns]:
    """By number."""
    rows = connection.execute(select(PartRow.number, PartRow.columns).filter_by(tenant=tenant, batch=batch))
    return {number: Columns.model_construct(**msgpack.unpackb(packed)) for number, packed in rows}


def drop(connection: Connection, tenant: str, batch: str) -> None:
    connection.execute(delete(PartRow).filter_by(tenant=tenant, batch=batch))


def make_way(connection: Connection, tenant: str, batch: str) -> None:
    """For a batch that has found no room. It counts as alive, and the tenant's silent ones go."""
    own = PartRow.tenant == tenant, PartRow.batch == batch
    last = connection.scalar(select(func.max(PartRow.number)).where(*own))
    stale = PartRow.created < now() - IN_THE_WAY_AFTER / 5  # since SQLite writes the whole part again
    connection.execute(update(PartRow).where(*own, PartRow.number == last, stale).values(created=now()))
    _drop_idle(connection, IN_THE_WAY_AFTER, PartRow.tenant == tenant)


def check_room_to_queue(connection: Connection, settings: Settings, tenant: str, batch: str) -> None:
    if tokens := connection.scalar(select(func.sum(PartRow.tokens)).filter_by(tenant=tenant, batch=batch)):
        queue = connection.execute(select(*quotas.QUEUE), {"tenant": tenant}).one()
        settings = settings_of(connection, settings, tenant)
        quotas.check_queue(settings, tenant, queue.queued_requests, queue.queued_tokens, tokens)


def sweep(connection: Connection) -> None:
    _drop_idle(connection, ABANDONED_AFTER)


def _drop_idle(connection: Connection, limit: timedelta, *rules: ColumnElement[bool]) -> None:
    """Drop the batches to which nothing has been added for so long."""
    idle = func.max(PartRow.created) < now() - limit
    abandoned = select(PartRow.tenant, PartRow.batch).where(*rules).group_by(PartRow.tenant, PartRow.batch).having(idle)
    if connection.execute(abandoned.limit(1)).first():  # most rounds then take no write lock
        connection.execute(delete(PartRow).where(tuple_(PartRow.tenant, PartRow.batch).in_(abandoned)))


def _check_room(connection: Connection, settings: Settings, tenant: str, batch: str, tokens: int) -> None:
    sizes = select(PartRow.batch, func.sum(PartRow.tokens).label("tokens"), func.count().label("parts"))
    oldest_first = sizes.filter_by(tenant=tenant).group_by(PartRow.batch).order_by(func.min(PartRow.created))
    uploads = connection.execute(oldest_first).all()
    own = sum(upload.tokens for upload in uploads if upload.batch == batch)
    if own + tokens > settings.max_queued_tokens:
        raise TooLargeError(
            f"The batch has at least {own + tokens:,} tokens. A tenant may queue {settings.max_queued_tokens:,}."
        )
    queue = connection.execute(select(*quotas.QUEUE), {"tenant": tenant}).one()
    # The oldest upload does not count the others. Otherwise two could each hold the room that the other needs.
    is_oldest = bool(uploads) and uploads[0].batch == batch
    if not is_oldest and (held := sum(upload.parts for upload in uploads)) >= MAX_TENANT_PARTS:
        raise TooManyRequestsError(f"{tenant} has uploaded {held:,} parts that no pass has named yet.")
    held = queue.queued_tokens + (own if is_oldest else queue.uploaded_tokens)
    quotas.check_queue(settings, tenant, queue.queued_requests, held, tokens)
