"""An API replica's operations on a real database, with the test in the place of the pool."""

import msgpack
import pytest
from sqlalchemy import event, select, update

from pissa_serve.clients.schemas.adapters import AdapterRequest
from pissa_serve.clients.schemas.columns import BatchRequest, Columns
from pissa_serve.clients.schemas.pools import PoolRequest, PoolState
from pissa_serve.clients.schemas.training import Datum
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.hosting.store_claim import claim_store
from pissa_serve.service.operations.adapters import Adapters
from pissa_serve.service.operations.batches import UploadedBatches
from pissa_serve.service.operations.futures import Futures
from pissa_serve.service.operations.intake import Intake
from pissa_serve.service.operations.training import Training
from pissa_serve.service.operations.watch import Watch
from pissa_serve.service.pools.feed import Feed
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.notices import Ended
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import RequestRow, now
from tests.postgres import database_url
from tests.tiny_models import tiny_model

ANN, BOB, NEXT = Principal("ann"), Principal("bob"), Identity()
QUEUED_TOKENS = 100


def columns(tokens=2, token=1):
    return Columns.of([Datum(tokens=[token] * tokens, targets=[2] * tokens)])


def batch(tokens=2, token=1):
    return BatchRequest(columns=columns(tokens, token))


class Coordinators:
    """Keeps what it is told, and has a real feed."""

    def __init__(self):
        self.feed, self.announced, self.following, self.most_following = Feed(), [], 0, 0

    def announce(self, pool_id, accepted):
        self.announced.append(accepted)

    def cancelled(self, pool_id, request_id):
        self.feed.publish([Ended(request_id)])

    def obstacles(self, pool_id):
        return {}

    def state(self, pool):
        return PoolState(status="ready" if pool.wanted else "stopped")

    async def follow(self, pool_id, bookmark, seconds):
        self.following += 1
        self.most_following = max(self.most_following, self.following)
        try:
            return await self.feed.follow(bookmark, 0.05)
        finally:
            self.following -= 1


class Replica:
    def __init__(self, settings, coordinators):
        self.settings, self.coordinators, self.database = settings, coordinators, Database(settings)
        watch, self.batches = Watch(settings, coordinators), UploadedBatches(settings, self.database)
        self.intake = Intake(settings, self.database, coordinators, watch)
        self.adapters = Adapters(settings, self.database, self.intake, coordinators)
        self.training, self.futures = Training(self.intake, self.batches), Futures(self.database, coordinators, watch)
        self.transactions = []
        event.listen(self.database.engine, "begin", self.transactions.append)

    def adapter(self, principal):
        return self.adapters.create(principal, AdapterRequest(model=str(tiny_model("llama")), rank=2), NEXT).adapter

    def change(self, request, **values):
        with self.database.transaction() as session:
            session.execute(update(RequestRow).where(RequestRow.id == request.id).values(values))

    def finish(self, request, result=None, publish=True):
        packed = msgpack.packb(result)
        self.change(request, status="succeeded", result=packed, finished=now())
        if publish:
            self.coordinators.feed.publish([Ended(request.id, "succeeded", None, packed)])

    def column(self, column):
        with self.database.transaction() as session:
            return session.scalars(select(column)).all()


@pytest.fixture
def replicas(tmp_path, database_kind):
    url, coordinators = database_url(tmp_path, database_kind), Coordinators()
    settings = Settings(data_dir=tmp_path, database_url=url, max_queued_tokens=QUEUED_TOKENS)
    made = [Replica(settings, coordinators) for _ in range(2)]
    made[0].database.migrate()
    claim_store(settings, made[0].database)
    PoolRecords(made[0].database).start(plan_pool(PoolRequest(model=str(tiny_model("llama")))))
    yield made
    for replica in made:
        replica.database.engine.dispose()


@pytest.fixture
def replica(replicas):
    return replicas[0]
