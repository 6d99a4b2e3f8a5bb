"""Takes a PEFT adapter in pieces. Each is an object of its own, so any replica takes any, in any order."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError, QuotaError, TooLargeError
from pissa_serve.clients.schemas.uploads import MAX_PIECES, UploadInfo, UploadRequest
from pissa_serve.service.base.places import located, recorded
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.base.store_marker import check_present
from pissa_serve.service.records import quotas
from pissa_serve.service.records.database import Database, find
from pissa_serve.service.records.tables import new_id, now
from pissa_serve.service.records.team_tables import UploadRow

PIECE_BYTES = 8 * 2**20
MAX_UPLOADS = 100
UNFINISHED_FOR, COMPLETE_FOR = timedelta(days=1), timedelta(hours=1)
"""How long one is kept after its last use."""


def used_upload(session: Session, principal: Principal, upload_id: str) -> UploadRow:
    """Its expiry is put off."""
    row = find(session, UploadRow, principal, upload_id, "upload")
    if row.expires <= now():
        raise NotFoundError(f"There is no upload {upload_id!r}.")
    row.expires = now() + (COMPLETE_FOR if row.complete else UNFINISHED_FOR)
    return row


class Uploads:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database

    def begin(self, principal: Principal, request: UploadRequest) -> UploadInfo:
        """The same files again give the same upload, with what it still lacks."""
        files = request.model_dump()["files"]
        digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
        kept = UploadRow.tenant == principal.tenant, UploadRow.expires > now()
        with self._database.locked(principal.tenant) as session:
            if first := session.scalar(select(UploadRow.id).where(*kept, UploadRow.digest == digest)):
                row = used_upload(session, principal, first)
            elif (session.scalar(select(func.count()).where(*kept)) or 0) >= MAX_UPLOADS:
                raise QuotaError(f"{principal.tenant} has {MAX_UPLOADS} uploads, the most that is allowed.")
            else:
                row = self._new(principal.tenant, digest, files)
                quotas.check_storage(session, self._settings, row.tenant, row.size)
                session.add(row)
        return self._info(row)

    def put(self, principal: Principal, upload_id: str, name: str, number: int, piece: bytes) -> None:
        row = self._used(principal, upload_id)
        if name not in row.files or number not in _pieces(row, name):
            raise NotFoundError(f"The upload {row.id} has no piece {number} of {name[:100]!r}.")
        if len(piece) != (size := min(row.piece_bytes, row.files[name]["size"] - number * row.piece_bytes)):
            raise InvalidRequestError(f"Piece {number} of {name} has {size:,} bytes, not {len(piece):,}.")
        if not row.complete:
            self._store(row).put(_key(name, number), piece)

    def finish(self, principal: Principal, upload_id: str) -> UploadInfo:
        """Join the pieces into files. The pieces of one that lacks its hash are dropped, to be sent again."""
        row = self._used(principal, upload_id)
        store, lacking = self._store(row), sum(map(len, self._info(row).missing.values()))
        if lacking and not self._used(principal, upload_id).complete:
            raise ConflictError(f"The upload {row.id} lacks {lacking:,} pieces.")
        with suppress(NotFoundError):  # another caller has finished meanwhile
            # The largest goes last, so that a failure never leaves it beside its pieces.
            for name in () if row.complete else sorted(row.files, key=lambda name: row.files[name]["size"]):
                store.write(name, _checked(store, row, name))
            with self._database.transaction() as session:
                finished = used_upload(session, principal, upload_id)
                finished.complete, finished.expires = True, now() + COMPLETE_FOR
            store.at("pieces").clear()
        if not (info := self._info(self._used(principal, upload_id))).complete:
            raise ConflictError(f"The upload {row.id} has lost pieces meanwhile. Send them again.")
        return info

    def delete(self, principal: Principal, upload_id: str) -> None:
        """Its room is free at once. The janitor removes its files."""
        with self._database.transaction() as session:
            find(session, UploadRow, principal, upload_id, "upload").expires = now()

    def _new(self, tenant: str, digest: str, files: dict[str, Any]) -> UploadRow:
        upload_id, piece_bytes = new_id("upload"), min(PIECE_BYTES, self._settings.max_body_bytes)
        if (size := sum(file["size"] for file in files.values())) > MAX_PIECES * piece_bytes:
            raise TooLargeError(f"The files have {size:,} bytes. An upload may have {MAX_PIECES * piece_bytes:,}.")
        location = recorded(self._settings, f"{self._settings.home(tenant)}/uploads/{upload_id}")
        row = UploadRow(id=upload_id, tenant=tenant, digest=digest, location=location, files=files, size=size)
        row.piece_bytes, row.complete, row.expires = piece_bytes, False, now() + UNFINISHED_FOR
        return row

    def _used(self, principal: Principal, upload_id: str) -> UploadRow:
        with self._database.transaction() as session:
            return used_upload(session, principal, upload_id)

    def _store(self, row: UploadRow) -> ObjectStore:
        check_present(self._settings)
        return open_store(located(self._settings, row.location))

    def _info(self, row: UploadRow) -> UploadInfo:
        missing = {}
        if not row.complete:
            there = {info.key for info in self._store(row).list()}
            missing = {name: [n for n in _pieces(row, name) if _key(name, n) not in there] for name in row.files}
        fields = {name: getattr(row, name) for name in ("id", "piece_bytes", "complete", "expires")}
        return UploadInfo(**fields, missing=missing)


def _pieces(row: UploadRow, name: str) -> range:
    return range(-(-row.files[name]["size"] // row.piece_bytes))


def _key(name: str, number: int) -> str:
    return f"pieces/{name}/{number}"


def _checked(store: ObjectStore, row: UploadRow, name: str) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for number in _pieces(row, name):
        digest.update(piece := store.read(_key(name, number)))
        yield piece
    if digest.hexdigest() != row.files[name]["sha256"]:
        store.at(f"pieces/{name}").clear()
        raise InvalidRequestError(f"{name} does not have the hash that was announced. Did it change? Upload it again.")
