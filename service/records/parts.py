"""The parts of batches that are too large for one body, until a pass names them."""

from datetime import timedelta

import msgpack
from sqlalchemy import Connection, delete, func, insert, select, tuple_

from pissa_serve.clients.errors import TooLargeError, TooManyRequestsError
from pissa_serve.clients.schemas.columns import MAX_PARTS, Columns
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import quotas
from pissa_serve.service.records.tables import PartRow, now

ABANDONED_AFTER = timedelta(hours=1)
MAX_TENANT_PARTS = 2 * MAX_PARTS


def put(connection: Connection, settings: Settings, tenant: str, batch: str, number: int, part: Columns) -> None:
    """Call it under the tenant's lock. A part with the same number is replaced."""
    connection.execute(delete(PartRow).filter_by(tenant=tenant, batch=batch, number=number))
    _check_room(connection, settings, tenant, batch, part.size)
    row = {"tenant": tenant, "batch": batch, "number": number, "tokens": part.size}
    connection.execute(insert(PartRow), row | {"columns": msgpack.packb(part.model_dump())})


def read(connection: Connection, tenant: str, batch: str) -> dict[int, Columns]:
    """By number."""
    rows = connection.execute(select(PartRow.number, PartRow.columns).filter_by(tenant=tenant, batch=batch))
    return {number: Columns.model_construct(**msgpack.unpackb(packed)) for number, packed in rows}


def drop(connection: Connection, tenant: str, batch: str) -> None:
    connection.execute(delete(PartRow).filter_by(tenant=tenant, batch=batch))


def sweep(connection: Connection) -> None:
    """Drop the batches to which nothing has been added for long."""
    idle = func.max(PartRow.created) < now() - ABANDONED_AFTER
    abandoned = select(PartRow.tenant, PartRow.batch).group_by(PartRow.tenant, PartRow.batch).having(idle)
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
