"""Which pools there are, and which of them should be running."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from pissa_serve.actors.models.routing import RoutingShape, routing_shape
from pissa_serve.clients.errors import InvalidRequestError, NotFoundError
from pissa_serve.service.base.places import within
from pissa_serve.service.base.pool_plan import PoolPlan
from pissa_serve.service.base.principal import ADMIN, Principal
from pissa_serve.service.records.database import Database, find
from pissa_serve.service.records.names import is_id
from pissa_serve.service.records.projections import pack_projections
from pissa_serve.service.records.tables import PoolRow, new_id, now

_ALL = select(PoolRow).order_by(PoolRow.number)
_RUNNING = _ALL.where(PoolRow.wanted)


class PoolRecords:
    """A pool's record outlives its ranks: its adapters are there again when a pool of that name starts."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> Sequence[PoolRow]:
        with self._database.transaction() as session:
            return session.scalars(_ALL).all()

    def get(self, pool_id: str) -> PoolRow:
        with self._database.transaction() as session:
            return _find(session, pool_id)

    def serving(self, model: str) -> PoolRow:
        """The running pool that a tenant means."""
        with self._database.transaction() as session:
            return serving(session, model)

    def start(self, plan: PoolPlan) -> PoolRow:
        """A pool of that name that is already running stays as it is."""
        with self._database.locked("pools") as session:
            row = _named(session, plan)
            if not row.wanted:
                _want(session, row, plan, configured=False)
            return row

    def stop(self, pool_id: str) -> PoolRow:
        with self._database.locked("pools") as session:
            row = _find(session, pool_id)
            row.wanted = False
            return row

    def configure(self, plans: Sequence[PoolPlan]) -> None:
        """Make these the pools that the server's settings ask for. Those started through the route stay."""
        names = [plan.settings.name for plan in plans]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidRequestError(f"Two pools are named {twice[0]}. Give one of them another `name`.")
        with self._database.locked("pools") as session:
            session.execute(update(PoolRow).where(PoolRow.configured, PoolRow.name.not_in(names)).values(wanted=False))
            session.execute(update(PoolRow).values(started=now()))
            for plan in plans:
                _want(session, _named(session, plan), plan, configured=True)


def _find(session: Session, reference: str) -> PoolRow:
    """By its id or its name."""
    if not is_id(reference, "pool"):
        reference = next((row.id for row in session.scalars(_ALL) if row.name == reference), reference)
    return find(session, PoolRow, Principal(ADMIN), reference, "pool")


def pool_routing(facts: Mapping[str, Any]) -> RoutingShape | None:
    return RoutingShape(*facts["routing"]) if facts.get("routing") else None


def serving(session: Session, model: str) -> PoolRow:
    running = session.scalars(_RUNNING).all()
    names = [(row.name, row) for row in running]
    names += [(other, row) for row in running for other in (row.alias, row.settings["model"])]
    for name, row in names:
        if name.rstrip("/") == model.rstrip("/"):
            return row
    served = f"Pools run for: {', '.join(row.name for row in running)}." if running else "No pool is running."
    raise NotFoundError(f"No pool serves {model[:200]!r}. {served} The operator starts one with --model.")


def follow_store(session: Session, before: str, after: str) -> None:
    """The store has moved, and with it any pool's model that lies in it."""
    for row in session.scalars(_ALL).all():
        if within(model := row.settings["model"], before):
            row.settings = row.settings | {"model": after + model.removeprefix(before)}


def _named(session: Session, plan: PoolPlan) -> PoolRow:
    row = session.scalar(select(PoolRow).where(PoolRow.name == plan.settings.name))
    if row is None and plan.settings.name == plan.settings.model:
        # A pool that is named by its model's place in the store keeps its adapters when that moves.
        moved = (each for each in session.scalars(_ALL).all() if each.name.startswith(("/", "s3://")))
        if row := next((each for each in moved if each.settings["model"] == plan.settings.model), None):
            row.name = plan.settings.name
    return row or PoolRow(id=new_id("pool"), tenant=ADMIN, name=plan.settings.name, wanted=False, generation=0)


def _want(session: Session, row: PoolRow, plan: PoolPlan, configured: bool) -> None:
    settings = plan.settings.model_dump(mode="json")
    row.generation += not row.wanted or row.settings != settings
    row.alias, row.settings = plan.alias, settings
    row.facts = plan.facts.model_dump(mode="json") | {"projections": pack_projections(plan.architecture.projections)}
    row.facts["routing"] = routing_shape(plan.architecture)
    row.wanted, row.configured, row.started = True, configured, now()
    session.add(row)
