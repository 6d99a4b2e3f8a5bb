"""A tenant's names for its own adapters and checkpoints, which stand wherever their ids do."""

import re
from collections.abc import Sequence

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, visible

MAX_NAME = 200


def is_id(text: str, kind: str) -> bool:
    return re.fullmatch(rf"{kind}-[0-9a-f]{{16}}", text) is not None


def adapter_id(session: Session, principal: Principal, text: str) -> str:
    """Text that is no name of the principal's own is taken for an id."""
    if is_id(text, "adapter") or not _may_be_name(text):
        return text
    return session.scalar(select(AdapterRow.id).filter_by(tenant=principal.tenant, name=text)) or text


def checkpoints_named(session: Session, principal: Principal, text: str) -> Sequence[CheckpointRow]:
    """All that `ADAPTER@NAME` could mean, newest first. Either part may have an @ of its own."""
    if "@" not in text or not _may_be_name(text):
        return []
    rules = []
    for at in [place for place, letter in enumerate(text[: MAX_NAME + 1]) if letter == "@"]:
        owner = select(AdapterRow.id).filter_by(tenant=principal.tenant, name=text[:at])
        of_adapter = or_(CheckpointRow.adapter == text[:at], CheckpointRow.adapter.in_(owner))
        rules.append(of_adapter & (CheckpointRow.name == text[at + 1 :]))
    query = visible(CheckpointRow, principal).where(CheckpointRow.kept()).order_by(CheckpointRow.number.desc())
    return session.scalars(query.where(or_(*rules))).all() if rules else []


def checkpoint_id(session: Session, principal: Principal, text: str) -> str:
    """Text that names none is given back."""
    found = checkpoints_named(session, principal, text)
    if len(found) > 1:
        choices = ", ".join(f"{row.id} ({row.format})" for row in found)
        raise InvalidRequestError(f"{text!r} names several checkpoints. Give one of {choices}.")
    return found[0].id if found else text


def _may_be_name(text: str) -> bool:
    """PostgreSQL raises on a NUL, and neither database takes half a surrogate pair."""
    return len(text) <= 2 * MAX_NAME + 1 and not re.search(r"[\x00\ud800-\udfff]", text)
