"""What a principal can do with adapters."""

from collections.abc import Callable

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.actors.formats.projection import HEAD
from pissa_serve.actors.training.orders import check_data
from pissa_serve.clients.errors import ConflictError, NotFoundError
from pissa_serve.clients.schemas.adapters import AdapterInfo, AdapterRequest, History, LoadRequest
from pissa_serve.clients.schemas.base import Page, Schema
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.training import AdamSettings, ForwardRequest, PassRequest
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.intake import Entry, Identity, Intake, looked_up, open_adapter
from pissa_serve.service.operations.origins import locate
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import history, quotas
from pissa_serve.service.records.database import Database, find, newest_first
from pissa_serve.service.records.journal import end_adapter
from pissa_serve.service.records.payloads import Nothing
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import AdapterRow, PoolRow, RequestRow, new_id, visible
from pissa_serve.service.records.views import adapter_info


class Adapters:
    """A call that gives a RequestRow has recorded the request. Its outcome comes from `Futures`."""

    def __init__(self, settings: Settings, database: Database, intake: Intake, coordinators: Coordinators) -> None:
        self._settings, self._database, self._intake, self._coordinators = settings, database, intake, coordinators
        self._pools = PoolRecords(database)

    def create(self, principal: Principal, request: AdapterRequest, identity: Identity) -> RequestRow:
        serving, tenant = looked_up(lambda: self._pools.serving(request.model)), principal.tenant
        located = looked_up(lambda: locate(self._settings, self._database, principal, request))

        def check(session: Session) -> Entry:
            pool, source = serving(), located()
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
                settings=None if source.location else _shape(request, pool).model_dump(mode="json"),
                init=None if source.location else request.init or "lora",
                seed=request.seed or 0,
                labels=request.metadata,
                last_seq=-1,
                position=-1,
            )
            session.add(row)
            return Entry(pool.id, source, adapter=row)

        return self._intake.accept(tenant, "create", request, identity, check)

    def run(self, principal: Principal, adapter_id: str, request: PassRequest, identity: Identity) -> RequestRow:
        """`forward` for a ForwardRequest, and otherwise `forward_backward`."""

        def check(_: Session, pool: PoolRow) -> None:
            check_data(request.data, request.loss, pool.facts["vocab_size"], pool.settings["max_sequence_tokens"])

        kind: Kind = "forward" if isinstance(request, ForwardRequest) else "forward_backward"
        tokens = sum(len(datum.tokens) for datum in request.data)
        return self._submit(principal, adapter_id, kind, request, identity, check, tokens=tokens)

    def step(self, principal: Principal, adapter_id: str, request: AdamSettings, identity: Identity) -> RequestRow:
        return self._submit(principal, adapter_id, "optim_step", request, identity)

    def save(self, principal: Principal, adapter_id: str, request: SaveRequest, identity: Identity) -> RequestRow:
        def check(session: Session, _: PoolRow) -> None:
            quotas.check_storage(session, self._settings, open_adapter(session, adapter_id).tenant)

        return self._submit(principal, adapter_id, "save", request, identity, check)

    def load(self, principal: Principal, adapter_id: str, request: LoadRequest, identity: Identity) -> RequestRow:
        located = looked_up(lambda: locate(self._settings, self._database, principal, request))
        return self._submit(principal, adapter_id, "load", request, identity, lambda *_: located())

    def skip(self, principal: Principal, adapter_id: str, seq: int) -> None:
        """Use up a sequence number, so that later ones need not wait for it."""
        self._submit(principal, adapter_id, "skip", Nothing(), Identity(seq=seq))

    def delete(self, principal: Principal, adapter_id: str, identity: Identity) -> RequestRow:
        """It takes its turn after the requests already accepted; in a stopped pool it fails them."""

        def check(session: Session) -> Entry:
            row = open_adapter(session, adapter_id)
            row.status = "deleting"
            return Entry(row.pool, Nothing(), adapter=row)

        tenant = self._owner(principal, adapter_id)
        request = self._intake.accept(tenant, "delete", Nothing(), identity, check, adapter_id)
        if not (pool := self._pools.get(request.pool)).wanted:
            with self._database.locked(tenant) as session:
                end_adapter(session, adapter_id, pool.name)
        return request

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
        models, tiers = {pool.id: pool.name for pool in self._pools.all()}, {}
        for pool in {row.pool for row in rows}:
            tiers.update(self._coordinators.tiers(pool, [row.id for row in rows]))
        return tuple(adapter_info(row, models[row.pool], tiers.get(row.id)) for row in rows)

    def _owner(self, principal: Principal, adapter_id: str) -> str:
        """A deleted adapter counts too, so that a repeat of its last request gets the first answer."""
        with self._database.transaction() as session:
            return find(session, AdapterRow, principal, adapter_id, "adapter").tenant

    def _submit(
        self,
        principal: Principal,
        adapter_id: str,
        kind: Kind,
        request: Schema,
        identity: Identity,
        check: Callable[[Session, PoolRow], Schema | None] = lambda *_: None,
        tokens: int = 0,
    ) -> RequestRow:
        """`check` may give a payload to log in the request's place."""

        def entry(session: Session) -> Entry:
            row = open_adapter(session, adapter_id)
            pool = session.scalars(select(PoolRow).where(PoolRow.id == row.pool)).one()
            if not pool.wanted:
                raise ConflictError(f"The pool for {pool.name} is stopped. The adapter is kept until it starts again.")
            return Entry(pool.id, check(session, pool) or request, tokens, row)

        return self._intake.accept(self._owner(principal, adapter_id), kind, request, identity, entry, adapter_id)


def _shape(request: AdapterRequest, pool: PoolRow) -> LoraSettings:
    fields = request.model_dump(include=set(LoraSettings.model_fields))
    if request.train_head:
        fields["targets"] = tuple(dict.fromkeys((*(request.targets or pool.facts["targets"]), HEAD)))
    return validated(LoraSettings, fields)
