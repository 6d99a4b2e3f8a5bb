"""A real log without the API: tests write requests straight into it."""

import msgpack
from sqlalchemy import select, update

from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.hosting.store_claim import claim_store
from pissa_serve.service.records import requests
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.payloads import Nothing, Source, pack_payload
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import AdapterRow, RequestRow, new_id
from tests.tiny_models import tiny_model


class RealLog:
    """With mixing off, no pass waits for others to fill it."""

    def __init__(self, folder, database_url=None):
        self.plan = plan_pool(PoolRequest(model=str(tiny_model("llama")), mixing=False, micro_batch_tokens=64))
        self.settings = Settings(data_dir=folder, database_url=database_url)
        self.database, self.ended = Database(self.settings), []
        self.database.migrate()
        claim_store(self.settings, self.database)
        self.record = PoolRecords(self.database).start(self.plan)
        self.journal = Journal(self.settings, self.database, self.record, self._publish)

    def create(self, tenant):
        shape = {"settings": {"rank": 2}, "init": "lora", "dtype": "float32", "seed": 0, "labels": {}}
        with self.database.transaction() as session:
            session.add(row := AdapterRow(id=new_id("adapter"), tenant=tenant, pool=self.record.id, **shape))
        return self.send(row.id, "create", Source())

    def send(self, adapter_id, kind, payload=None, **values):
        with self.database.locked("tests") as session:
            adapter = session.scalars(select(AdapterRow).where(AdapterRow.id == adapter_id)).one()
            adapter.last_seq += 1
            row = RequestRow(
                id=new_id("request"),
                tenant=adapter.tenant,
                pool=adapter.pool,
                adapter=adapter.id,
                seq=adapter.last_seq,
                digest="",
                kind=kind,
                tokens=payload.columns.size if hasattr(payload, "columns") else 0,
                payload=pack_payload(payload or Nothing()),
                **values,
            )
            session.add(row)
        return row

    def cancel(self, request):
        with self.database.connection() as connection:
            requests.cancel(connection, Principal(request.tenant), request.id)

    def change(self, request, **values):
        with self.database.transaction() as session:
            session.execute(update(RequestRow).where(RequestRow.id == request.id).values(values))

    def row(self, request):
        with self.database.transaction() as session:
            return session.scalars(select(RequestRow).where(RequestRow.id == request.id)).one()

    def result(self, request):
        return msgpack.unpackb(self.row(request).result)

    def _publish(self, ended):
        self.ended.extend(each.id for each in ended)
