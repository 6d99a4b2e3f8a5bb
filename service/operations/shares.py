"""Lets other tenants read a checkpoint or an init job."""

from sqlalchemy.orm import Session

from pissa_serve.clients.errors import ConflictError, InvalidRequestError
from pissa_serve.clients.schemas.base import Page
from pissa_serve.clients.schemas.teams import EVERYBODY, ShareInfo
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.operations.checkpoints import own_checkpoint
from pissa_serve.service.records import names, shares, tenants
from pissa_serve.service.records.database import Database, newest_first
from pissa_serve.service.records.jobs import find_job
from pissa_serve.service.records.tables import CheckpointRow, JobRow
from pissa_serve.service.records.team_tables import ShareRow
from pissa_serve.service.records.tinker_tables import RECIPIENTS_LABEL


class Shares:
    def __init__(self, database: Database) -> None:
        self._database = database

    def grant(self, principal: Principal, record: str, reader: str) -> ShareInfo:
        with self._database.transaction() as session:
            row = _own(session, principal, record)
            if reader != EVERYBODY:
                tenants.check_exists(session, reader)
        _check_shareable(row)
        with self._database.locked(row.tenant) as session:
            return _info(shares.grant(session, row, reader))

    def withdraw(self, principal: Principal, record: str, reader: str) -> None:
        """What the reader has made of it stays, and its accepted requests still run."""
        with self._database.transaction() as session:
            row = _own(session, principal, record)
            if reader != EVERYBODY:
                tenants.check_exists(session, reader)
        with self._database.locked(row.tenant) as session:
            readers = shares.readers(session, row.id)
            if reader not in readers and EVERYBODY in readers:
                raise ConflictError(f"{row.id} is shared with all, so {reader} can still read it. Take that back.")
            shares.withdraw(session, row.id, reader)

    def page(self, principal: Principal, limit: int, after: str | None) -> Page[ShareInfo]:
        with self._database.transaction() as session:
            rows, following = newest_first(session, ShareRow, shares.given_and_received(principal), limit, after)
        return Page(items=tuple(map(_info, rows)), next=following)


def _own(session: Session, principal: Principal, record: str) -> CheckpointRow | JobRow:
    return (find_job if names.is_id(record, "job") else own_checkpoint)(session, principal, record)


def _check_shareable(row: CheckpointRow | JobRow) -> None:
    if isinstance(row, JobRow):
        if row.files is None:
            raise ConflictError(f"Job {row.id} has no artifact to share: its status is {row.status}.")
    elif RECIPIENTS_LABEL in row.labels:
        raise InvalidRequestError(f"{row.id} is encrypted only as Tinker's clients download it. Readers would see it.")
    elif any("\x00" in text for text in row.labels.values()):
        raise InvalidRequestError(f"The metadata of {row.id} has a NUL character, which others' lists could not read.")


def _info(row: ShareRow) -> ShareInfo:
    return ShareInfo.model_validate(row, from_attributes=True)
