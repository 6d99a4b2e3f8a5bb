"""Sessions and their samplers. The end of a session frees its adapters' memory, and deletes nothing."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import Any

from sqlalchemy import delete, exists, func, select, update
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import ConflictError, NotFoundError, TooManyRequestsError
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.http.context import Services
from pissa_serve.service.http.tinker.bodies import CreateSession
from pissa_serve.service.http.tinker.names import is_run, model_name, runs, session_of
from pissa_serve.service.records.database import find
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import AdapterRow, new_id, now, visible
from pissa_serve.service.records.tinker_tables import LinkRow, SamplerRow, SessionRow

LAPSE = timedelta(minutes=2)
"""The SDK sends a heartbeat every ten seconds."""
ENDED_AFTER = timedelta(hours=1)
"""The cookbook never closes a session, and a pause must not cost a run."""
KEPT = timedelta(days=30)
MAX_LIVE_SESSIONS = 1000


def open_session(server: Services, principal: Principal, body: CreateSession) -> str:
    row = SessionRow(
        id=new_id("session"), tenant=principal.tenant, labels=body.user_metadata or {}, display_name=body.display_name
    )
    with server.database.locked(row.tenant) as session:
        live = session.scalar(select(func.count()).where(SessionRow.tenant == row.tenant, SessionRow.live))
        if (live or 0) >= MAX_LIVE_SESSIONS:
            raise TooManyRequestsError(f"{row.tenant} has {live:,} open sessions, the most that is allowed.")
        session.add(row)
    return row.id


def find_session(session: Session, principal: Principal, session_id: str) -> SessionRow:
    return find(session, SessionRow, principal, session_id, "session")


def hear(server: Services, principal: Principal, session_id: str) -> bool:
    """False if the session has finished. One that had only lapsed goes on."""
    with server.database.transaction() as session:
        row = find_session(session, principal, session_id)
        if not row.finished:
            row.heard, row.live = now(), True
    return not row.finished


def finish(server: Services, principal: Principal, session_id: str) -> None:
    with server.database.transaction() as session:
        row = find_session(session, principal, session_id)
        row.finished = True
    _release(server, row)


def sampler_id(session_id: str, number: int) -> str:
    return f"{session_id}:sample:{number}"


def is_sampler_id(text: str) -> bool:
    return ":sample:" in text


def add_in_flight_sampler(server: Services, principal: Principal, run_id: str, number: int, save: FutureState) -> str:
    adapter, session_id = server.adapters.row(principal, save.adapter or ""), session_of(run_id)
    model = model_name(server.pools.records.get(adapter.pool).name, adapter.init)
    row = SamplerRow(id=sampler_id(session_id, number), tenant=adapter.tenant, session=session_id, model=model)
    row.checkpoint = f"{adapter.id}@{save.seq}"
    add_sampler(server, row)
    return sampler_id(session_id, number)


def weights_of(sampler: SamplerRow) -> dict[str, Any]:
    """As a sampling request names them."""
    adapter, in_flight, seq = (sampler.checkpoint or "").partition("@")
    return {"in_flight": {"adapter": adapter, "seq": int(seq)}} if in_flight else {"checkpoint": sampler.checkpoint}


def add_sampler(server: Services, row: SamplerRow) -> None:
    """A repeat changes nothing."""
    with server.database.locked(row.tenant) as session:
        find_session(session, Principal(row.tenant), row.session)
        first = session.scalar(select(SamplerRow).where(SamplerRow.id == row.id))
        if first is None:
            session.add(row)
        elif (first.tenant, first.model, first.checkpoint) != (row.tenant, row.model, row.checkpoint):
            raise ConflictError(f"The sampler {row.id} already exists, for other weights.")


def find_sampler(server: Services, principal: Principal, sampler: str) -> SamplerRow:
    query = visible(SamplerRow, principal).where(SamplerRow.id == sampler)
    with server.database.transaction() as session:
        row = session.scalar(query) if re.fullmatch(r"[a-z0-9:-]+", sampler) else None
    if row is None:
        raise NotFoundError(f"There is no sampler {sampler[:100]!r}.")
    return row


def tend_sessions(server: Services) -> None:
    """Several replicas may do this at once."""
    with server.database.transaction() as session:
        lapsed = session.scalars(select(SessionRow).where(SessionRow.live, SessionRow.heard < now() - LAPSE)).all()
    for row in lapsed:
        _release(server, row)
    with server.database.transaction() as session:
        session.execute(delete(LinkRow).where(LinkRow.expires <= now()))
        if session.connection().execute(delete(SessionRow).where(SessionRow.heard < now() - KEPT)).rowcount:
            session.execute(delete(SamplerRow).where(~exists().where(SessionRow.id == SamplerRow.session)))


def prune_runs(server: Services, principal: Principal) -> list[str]:
    """Have the principal's own runs deleted whose session has finished or fallen silent. Gives their adapters' ids."""
    going_on = SessionRow.tenant == principal.tenant, ~SessionRow.finished, SessionRow.heard > now() - ENDED_AFTER
    own = runs(principal).where(AdapterRow.tenant == principal.tenant, AdapterRow.status != "deleting")
    with server.database.transaction() as session:
        adapters = session.scalars(own).all()
        open_sessions = set(session.scalars(select(SessionRow.id).where(*going_on)))
    ended = [row.id for row in adapters if is_run(row.name or "") and session_of(row.name or "") not in open_sessions]
    for adapter_id in ended:
        with suppress(NotFoundError):
            server.adapters.delete(principal, adapter_id, Identity())
    return ended


def _release(server: Services, row: SessionRow) -> None:
    owner = Principal(row.tenant)
    with server.database.transaction() as session:
        adapters = session.scalars(runs(owner, row.id)).all()
    for adapter in adapters:
        with suppress(NotFoundError):
            server.adapters.release(owner, adapter.id)
    with server.database.transaction() as session:
        still_silent = SessionRow.id == row.id, SessionRow.heard == row.heard
        session.execute(update(SessionRow).where(*still_silent).values(live=False))
