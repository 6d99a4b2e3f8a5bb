"""What a principal can do with adapters, other than train them."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from pissa_serve.actors.formats.projection import HEAD
from pissa_serve.actors.formats.targets import explicit_targets
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.adapters import AdapterInfo, AdapterRequest, History, LoadRequest
from pissa_serve.clients.schemas.base import Page, Schema
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.intake import Intake, digest, looked_up
from pissa_serve.service.operations.janitor import finish_deletions
from pissa_serve.service.operations.origins import hold, locate
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import history, names, quotas
from pissa_serve.service.records.database import Database, find, newest_first
from pissa_serve.service.records.intake import Entry, Identity, Submission
from pissa_serve.service.records.payloads import Nothing, pack_payload
from pissa_serve.service.records.pools import PoolRecords, serving
from pissa_serve.service.records.projections import pool_projections
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import AdapterRow, PoolRow, new_id, visible
from pissa_serve.service.records.views import adapter_info


class Adapters:
    """A call that gives a `FutureState` has recorded the request. Its outcome comes from `Futures`."""

    def __init__(self, settings: Settings, database: Database, intake: Intake, coordinators: Coordinators) -> None:
        self._settings, self._database, self._intake, self._coordinators = settings, database, intake, coordinators
        self._pools = PoolRecords(database)

    def create(self, principal: Principal, request: AdapterRequest, identity: Identity) -> FutureState:
        tenant = principal.tenant
        located = looked_up(lambda: locate(self._settings, self._database, principal, request))
        shape = looked_up(lambda: None if request.sources else _shape(request, self._pools.serving(request.model)))

        def check(session: Session) -> Entry:
            pool, source = serving(session, request.model), located()
            holds = hold(session, source)
            quotas.check_adapters(session, self._settings, tenant)
            quotas.check_storage(session, self._settings, tenant)
            namesake = select(AdapterRow.id).where(AdapterRow.tenant == tenant, AdapterRow.name == request.name)
            if request.name and (other := session.scalar(namesake)):
                raise ConflictError(f"The adapter {other} already has the name {request.name!r}.")
            row = AdapterRow(
                **request.model_dump(include={"name", "dtype", "expert_dtype"}),
                id=new_id("adapter"),
                tenant=tenant,
                pool=pool.id,
                settings=shape(),
                init=None if source.location else request.init or "lora",
                seed=request.seed or 0,
                labels=request.metadata,
                last_seq=0,
                position=-1,
            )
            session.add(row)
            return Entry(pack_payload(source), pool=pool, created=row.id, holds=holds)

        return self._submit(principal, None, "create", request, identity, check)

    def save(self, principal: Principal, adapter_id: str, request: SaveRequest, identity: Identity) -> FutureState:
        def check(session: Session) -> Entry:
            owner = find(session, AdapterRow, principal, adapter_id, "adapter").tenant
            quotas.check_storage(session, self._settings, owner)
            return Entry(pack_payload(request))

        return self._submit(principal, adapter_id, "save", request, identity, check)

    def load(self, principal: Principal, adapter_id: str, request: LoadRequest, identity: Identity) -> FutureState:
        located = looked_up(lambda: locate(self._settings, self._database, principal, request))

        def check(session: Session) -> Entry:
            source = located()
            return Entry(pack_payload(source), holds=hold(session, source))

        return self._submit(principal, adapter_id, "load", request, identity, check)

    def delete(self, principal: Principal, adapter_id: str, identity: Identity) -> FutureState:
        """It takes its turn after the requests already accepted, even if their pool is stopped."""

        def check(session: Session) -> Entry:
            session.execute(update(AdapterRow).where(AdapterRow.id == adapter_id).values(status="deleting"))
            return Entry(pack_payload(Nothing()))

        request = self._submit(principal, adapter_id, "delete", Nothing(), identity, check)
        finish_deletions(self._database)
        return request

    async def identify(self, principal: Principal, reference: str) -> str:
        """The id of the principal's adapter of this name. An id is given back without a look at the database."""

        def look_up() -> str:
            with self._database.transaction() as session:
                return names.adapter_id(session, principal, reference)

        return reference if names.is_id(reference, "adapter") else await run_in_threadpool(look_up)

    def release(self, principal: Principal, adapter_id: str) -> None:
        """Free its memory as if it had been idle for long. Nothing is lost."""
        self._coordinators.release(self.row(principal, adapter_id).pool, adapter_id)

    def row(self, principal: Principal, adapter_id: str) -> AdapterRow:
        with self._database.transaction() as session:
            row = find(session, AdapterRow, principal, adapter_id, "adapter")
        if row.status == "deleted":
            raise NotFoundError(f"There is no adapter {adapter_id!r}.")
        return row

    def get(self, principal: Principal, adapter_id: str) -> AdapterInfo:
        return self._infos([self.row(principal, adapter_id)])[0]

    def history(self, principal: Principal, adapter_id: str) -> History:
        row = self.row(principal, adapter_id)
        with self._database.transaction() as session:
            return history.read(session, row.id)

    def page(self, principal: Principal, name: str | None, limit: int, after: str | None) -> Page[AdapterInfo]:
        query = visible(AdapterRow, principal).where(AdapterRow.status != "deleted")
        if name is not None:
            query = query.where(AdapterRow.name == name)
        with self._database.transaction() as session:
            rows, following = newest_first(session, AdapterRow, query, limit, after)
        return Page(items=self._infos(list(rows)), next=following)

    def _infos(self, rows: list[AdapterRow]) -> tuple[AdapterInfo, ...]:
        pools, tiers = {pool.id: pool for pool in self._pools.all()}, {}
        for pool in {row.pool for row in rows}:
            tiers.update(self._coordinators.tiers(pool, [row.id for row in rows]))
        return tuple(adapter_info(row, pools[row.pool], tiers.get(row.id)) for row in rows)

    def _submit(
        self,
        principal: Principal,
        adapter_id: str | None,
        kind: Kind,
        request: Schema,
        identity: Identity,
        check: Callable[[Session], Entry],
    ) -> FutureState:
        hashed = digest(kind, adapter_id, identity, request)
        submission = Submission(principal, kind, adapter_id, identity, hashed, lambda session, _: check(session))
        return self._intake.accept_alone(submission)


def _shape(request: AdapterRequest, pool: PoolRow) -> dict[str, Any]:
    """A fresh adapter's settings as they are stored: with its exclusions and the head worked into the targets."""
    fields = request.model_dump(include=set(LoraSettings.model_fields))
    if request.exclude_targets or (request.train_head and request.targets is None):
        settings, excluded = validated(LoraSettings, fields), request.exclude_targets or ()
        fields["targets"] = explicit_targets(pool_projections(pool), settings, excluded)
    if request.train_head:
        if HEAD in (request.exclude_targets or ()):
            raise InvalidRequestError(f"train_head contradicts the exclusion of {HEAD}.")
        fields["targets"] = tuple(dict.fromkeys((*fields["targets"], HEAD)))
    return validated(LoraSettings, fields).model_dump(mode="json")
