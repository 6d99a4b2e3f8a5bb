"""Who may read a checkpoint or an init job beside its owner."""

from sqlalchemy import ColumnElement, Select, delete, exists, or_, select, true
from sqlalchemy.orm import Session

from pissa_serve.clients.schemas.teams import EVERYBODY
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.records.tables import CheckpointRow, JobRow, Record, new_id
from pissa_serve.service.records.team_tables import ShareRow


def readable(table: type[Record], principal: Principal) -> Select[Record]:
    """In the place of `visible`, for a request that changes nothing of the record."""
    return select(table).where(may_read(table, principal))


def may_read(table: type[Record], principal: Principal) -> ColumnElement[bool]:
    if principal.is_admin:
        return true()
    return or_(table.tenant == principal.tenant, table.id.in_(select(ShareRow.record).where(_for(principal))))


def given_and_received(principal: Principal) -> Select[ShareRow]:
    query = select(ShareRow).where(_alive())
    return query if principal.is_admin else query.where(or_(ShareRow.tenant == principal.tenant, _for(principal)))


def grant(session: Session, record: CheckpointRow | JobRow, reader: str) -> ShareRow:
    """Call it under the owner's lock. A repeat changes nothing."""
    if (row := session.scalar(select(ShareRow).filter_by(record=record.id, reader=reader))) is None:
        session.add(row := ShareRow(id=new_id("share"), tenant=record.tenant, record=record.id, reader=reader))
        session.flush()
    return row


def withdraw(session: Session, record_id: str, reader: str) -> None:
    session.execute(delete(ShareRow).filter_by(record=record_id, reader=reader))


def readers(session: Session, record_id: str) -> set[str]:
    return set(session.scalars(select(ShareRow.reader).filter_by(record=record_id)))


def public_among(session: Session, record_ids: list[str]) -> set[str]:
    return set(
        session.scalars(select(ShareRow.record).filter_by(reader=EVERYBODY).where(ShareRow.record.in_(record_ids)))
    )


def sweep(session: Session) -> None:
    recorded = exists().where(CheckpointRow.id == ShareRow.record) | exists().where(JobRow.id == ShareRow.record)
    if session.scalar(select(ShareRow.id).where(~recorded).limit(1)):  # most rounds then take no write lock
        session.execute(delete(ShareRow).where(~recorded))


def _for(principal: Principal) -> ColumnElement[bool]:
    return ShareRow.reader.in_((principal.tenant, EVERYBODY))


def _alive() -> ColumnElement[bool]:
    checkpoint = exists().where(CheckpointRow.id == ShareRow.record, CheckpointRow.kept())
    return checkpoint | exists().where(JobRow.id == ShareRow.record, ~JobRow.deleted)
