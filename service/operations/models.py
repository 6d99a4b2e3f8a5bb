"""What can be sampled by name: a pool's base, an adapter as it is now, or a checkpoint."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import select, update
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import NotFoundError
from pissa_serve.clients.schemas.checkpoints import EXPORTS, SaveRequest
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.operations.adapters import Adapters
from pissa_serve.service.operations.futures import Futures
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.entries import checkpoint_id
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.names import checkpoints_named
from pissa_serve.service.records.pools import serving
from pissa_serve.service.records.shares import readable
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, PoolRow, RequestRow, now, visible

MAX_LISTED = 1000
"""Of adapters, and of checkpoints."""
LAST_USE = timedelta(seconds=60)
"""How long an adapter's earlier copies last once it has changed, and how long one must have left to be used again."""
_COPY_LABEL, _COPY_KEY = "copied for", "as it is now"
"""No client's idempotency key has a space."""
_LIVING = AdapterRow.status.in_(("creating", "ready"))


class Model(NamedTuple):
    name: str
    pool: PoolRow
    weights: AdapterRow | CheckpointRow | None
    """None: the bare base."""


class Models:
    def __init__(self, database: Database, adapters: Adapters, futures: Futures) -> None:
        self._database, self._adapters, self._futures = database, adapters, futures

    def find(self, principal: Principal, name: str) -> Model:
        """A pool's name comes first, then an id, an adapter's name, and `ADAPTER@CHECKPOINT`."""
        with self._database.transaction() as session:
            with suppress(NotFoundError):
                return Model(name, serving(session, name), None)
            if (weights := next(_named(session, principal, name), None)) is None:
                raise NotFoundError(f"There is no model {name[:200]!r}. GET /v1/models lists those that you can use.")
            pool = session.scalars(select(PoolRow).where(PoolRow.id == weights.pool)).one()
            if not pool.wanted:
                raise NotFoundError(f"{name[:200]!r} needs the pool for {pool.name}, which is stopped.")
            return Model(name, pool, weights)

    def all(self, principal: Principal) -> list[Model]:
        """Each by its name if `find` gives it for that, or else by its id. Unnamed samplers are left out."""
        with self._database.transaction() as session:
            pools = {pool.id: pool for pool in session.scalars(select(PoolRow).where(PoolRow.wanted))}
            living = visible(AdapterRow, principal).where(_LIVING, AdapterRow.pool.in_(pools))
            kept = readable(CheckpointRow, principal).where(CheckpointRow.kept(), CheckpointRow.pool.in_(pools))
            kept = kept.where(CheckpointRow.format.not_in(EXPORTS), ~CheckpointRow.renewed)
            adapters = session.scalars(living.order_by(AdapterRow.number.desc()).limit(MAX_LISTED)).all()
            checkpoints = session.scalars(kept.order_by(CheckpointRow.number.desc()).limit(MAX_LISTED)).all()
        models = [Model(pool.name, pool, None) for pool in pools.values()]
        taken = {name for pool in pools.values() for name in (pool.name, pool.alias, pool.settings["model"])}
        taken |= {row.id for row in (*adapters, *checkpoints)}

        def add(row: AdapterRow | CheckpointRow, name: str | None) -> str:
            taken.add(shown := name if name and name not in taken and row.tenant == principal.tenant else row.id)
            models.append(Model(shown, pools[row.pool], row))
            return shown

        names = {adapter.id: add(adapter, adapter.name) for adapter in adapters}
        for row in checkpoints:
            add(row, row.name and f"{names.get(row.adapter, row.adapter)}@{row.name}")
        return models

    async def checkpoint(self, principal: Principal, model: Model) -> str | None:
        """The id of its weights. An adapter is copied after the requests so far, unless its last copy will do."""
        if not isinstance(model.weights, AdapterRow):
            return model.weights.id if model.weights else None
        save, done = await run_in_threadpool(self._copy, principal, model.weights)
        if not done:
            await self._futures.result(principal, save)
        return checkpoint_id(save)

    def _copy(self, principal: Principal, adapter: AdapterRow) -> tuple[str, bool]:
        """The request that saves it, and whether that has ended."""
        with self._database.transaction() as session:
            newest = RequestRow.adapter == adapter.id, RequestRow.seq == adapter.last_seq
            last = session.execute(
                select(RequestRow.id, RequestRow.status).where(*newest, RequestRow.key.startswith(_COPY_KEY))
            ).first()
            if last and last.status == "queued":
                return last.id, False
            copies = CheckpointRow.adapter == adapter.id, CheckpointRow.labels[_COPY_LABEL].as_string() == "text"
            lasting = *copies, CheckpointRow.renewed, CheckpointRow.expires > now() + LAST_USE
            ids = session.scalars(select(CheckpointRow.id).where(*lasting)).all()
        if last and checkpoint_id(last.id) in ids:
            return last.id, True
        with self._database.transaction() as session:
            session.execute(
                update(CheckpointRow).where(*lasting, CheckpointRow.id.in_(ids)).values(expires=now() + LAST_USE)
            )
        request = SaveRequest(format="sampler", metadata={_COPY_LABEL: "text"})
        identity = Identity(key=f"{_COPY_KEY} {adapter.id} {adapter.last_seq}")  # those who ask together share it
        return self._adapters.save(principal, adapter.id, request, identity).id, False


def _named(session: Session, principal: Principal, name: str) -> Iterator[AdapterRow | CheckpointRow]:
    """The best match first. Even the administrator knows another tenant's only by their ids."""
    adapters = visible(AdapterRow, principal).where(_LIVING)
    checkpoints = readable(CheckpointRow, principal).where(CheckpointRow.kept())
    yield from session.scalars(adapters.where(AdapterRow.id == name)).all()
    yield from session.scalars(checkpoints.where(CheckpointRow.id == name)).all()
    own = adapters.where(AdapterRow.tenant == principal.tenant)
    yield from session.scalars(own.where(AdapterRow.name == name)).all()
    yield from (row for row in checkpoints_named(session, principal, name) if row.format not in EXPORTS)
