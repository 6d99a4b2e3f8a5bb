"""Batches that are uploaded in parts, and joined into one request."""

from collections.abc import Sequence

import numpy as np

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError, TooManyRequestsError
from pissa_serve.clients.schemas.columns import COLUMNS, Columns, Parts
from pissa_serve.clients.schemas.training import MAX_SEQUENCES
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import parts
from pissa_serve.service.records.database import Database

MAX_BATCH_BYTES = 500 * 10**6
"""PostgreSQL returns no value of 512 MiB, and SQLite takes no row of a gigabyte, the result included."""
_ONE = np.float32(1).tobytes()


class MissingPartError(InvalidRequestError):
    """The other parts are kept, so that sending this one is enough."""


class UploadedBatches:
    """A batch's name belongs to the principal that uploads it."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database

    def put(self, principal: Principal, batch: str, number: int, part: Columns) -> None:
        try:
            with self._database.locked(principal.tenant) as session:
                parts.put(session.connection(), self._settings, principal.tenant, batch, number, part)
        except TooLargeError:
            self.drop(principal, batch)
            raise
        except TooManyRequestsError:
            self.keep_waiting(principal, batch)
            raise

    def check_room(self, principal: Principal, batch: str) -> None:
        """Refuse a pass for a full queue before its parts are read."""
        with self._database.connection() as connection:
            parts.check_room_to_queue(connection, self._settings, principal.tenant, batch)

    def keep_waiting(self, principal: Principal, batch: str) -> None:
        with self._database.locked(principal.tenant) as session:
            parts.make_way(session.connection(), principal.tenant, batch)

    def drop(self, principal: Principal, batch: str) -> None:
        with self._database.connection() as connection:
            parts.drop(connection, principal.tenant, batch)

    def joined(self, principal: Principal, named: Parts) -> Columns:
        with self._database.connection() as connection:
            found = parts.read(connection, principal.tenant, named.batch)
        if missing := set(range(named.count)) - found.keys():
            raise MissingPartError(f"Part {min(missing)} of the batch {named.batch} was not uploaded, or has expired.")
        if len(found) > named.count:
            raise InvalidRequestError(f"The batch {named.batch} has {len(found):,} parts, not {named.count:,}.")
        return join([found[number] for number in range(named.count)])


def join(pieces: Sequence[Columns], noun: str = "Part") -> Columns:
    lengths = np.concatenate([np.diff(np.frombuffer(piece.offsets, "<i4")) for piece in pieces])
    if len(lengths) > MAX_SEQUENCES:
        raise TooLargeError(f"The batch has {len(lengths):,} sequences. A request may have {MAX_SEQUENCES:,}.")
    widths = {name: max(piece.widths.get(name, 0) for piece in pieces) for name in COLUMNS}
    if len({piece.widths.get("routing") for piece in pieces} - {None}) > 1:
        raise InvalidRequestError("The parts differ in the length of a token's routing.")
    if (size := int(lengths.sum()) * sum(widths.values())) > MAX_BATCH_BYTES:
        raise TooLargeError(f"The batch has {size:,} bytes. A request may have {MAX_BATCH_BYTES:,}.")
    columns = {}
    for name in filter(widths.get, COLUMNS):
        buffers = [getattr(piece, name) for piece in pieces]
        if None in buffers and name != "weights":
            raise InvalidRequestError(f"{noun} {buffers.index(None)} has no {name}, though others have.")
        columns[name] = b"".join(buffer or _ONE * piece.size for buffer, piece in zip(buffers, pieces, strict=True))
    return Columns(offsets=np.concatenate([[0], lengths.cumsum()]).astype("<i4").tobytes(), **columns)
