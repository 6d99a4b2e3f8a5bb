"""The engine on real ranks and a real log, turned round by round, so that the order of events is certain."""

import asyncio
from pathlib import Path

import pytest
from sqlalchemy import update

from pissa_serve.clients.schemas.adapters import AdapterRequest
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo, SaveRequest
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.clients.schemas.training import PassRequest
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations import futures
from pissa_serve.service.operations.adapters import Adapters
from pissa_serve.service.operations.intake import Identity, Intake
from pissa_serve.service.pools import saves
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.pools.engine import Engine
from pissa_serve.service.pools.ranks import Ranks
from pissa_serve.service.records.database import Database, find
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import RequestRow
from tests.actors.training.pool import ADAM, batch
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_model

ANN, BOB, NEXT = Principal("ann"), Principal("bob"), Identity()
EXPORT = SaveRequest(format="peft", name="latest", overwrite=True)


class Pool:
    """A coordinator's parts without its thread. With mixing off, no pass waits for others to fill it."""

    def __init__(self, folder):
        plan = plan_pool(PoolRequest(model=str(tiny_model("llama")), mixing=False))
        self.settings = Settings(data_dir=folder)
        self.database, self.absent, self.ended = Database(self.settings), Coordinators(self.settings), []
        self.database.migrate()
        intake = Intake(self.settings, self.database, self.absent)
        self.adapters = Adapters(self.settings, self.database, intake, self.absent)
        self.journal = Journal(self.settings, self.database, PoolRecords(self.database).start(plan), self.ended.append)
        self.ranks = Ranks(plan, str(folder / "spill"), lambda: False)
        self.engine = Engine(self.settings, plan, self.ranks, self.journal, 64)

    def create(self, principal):
        return self.adapters.create(principal, AdapterRequest(model=str(tiny_model("llama")), rank=2), NEXT)

    def adapter(self, principal):
        return self.finish(self.create(principal)).adapter

    def finish(self, request):
        """Stops after the round in which the request ends, and gives its row."""

        def turn():
            self.engine.add(self.journal.take())
            self.engine.tend()
            self.engine.work()
            return request.id in self.ended

        eventually(turn, 180)
        with self.database.transaction() as session:
            return find(session, RequestRow, Principal(request.tenant), request.id, "future")

    def folder(self, save):
        return Path(self.settings.home(save.tenant), "checkpoints", save.id.replace("request", "checkpoint"))


@pytest.fixture(scope="module")
def pool(ray_cluster, tmp_path_factory):
    made = Pool(tmp_path_factory.mktemp("engine"))
    yield made
    made.engine.close()
    made.ranks.close()


def test_a_late_export_fails_by_name_and_leaves_no_file(pool, monkeypatch):
    monkeypatch.setattr(saves, "SLOW_DEADLINES", 0)
    late = pool.adapters.save(ANN, pool.adapter(ANN), EXPORT, NEXT)
    assert "missed its deadline" in pool.finish(late).error["message"]
    eventually(lambda: not pool.folder(late).exists())


def test_an_adapters_next_export_begins_when_the_last_has_ended(pool, monkeypatch):
    adapter, begun, begin = pool.adapter(ANN), [], pool.engine.writes.begin
    first = pool.adapters.save(ANN, adapter, EXPORT, NEXT)
    pool.adapters.run(ANN, adapter, PassRequest(data=batch(0)), NEXT)
    pool.adapters.step(ANN, adapter, ADAM, NEXT)
    second = pool.adapters.save(ANN, adapter, EXPORT, NEXT)

    def watched(name, location, *rest):
        begun.append((Path(location).parent, first.id in pool.ended))
        begin(name, location, *rest)

    monkeypatch.setattr(pool.engine.writes, "begin", watched)
    assert [CheckpointInfo.model_validate_json(pool.finish(save).result).step for save in (first, second)] == [0, 1]
    assert begun == [(pool.folder(first), False), (pool.folder(second), True)]


@pytest.mark.parametrize("crashes", [0, 1])
def test_a_write_goes_on_beside_passes_unless_it_was_under_way_at_a_crash(pool, crashes):
    saver, learner = pool.adapter(ANN), pool.adapter(BOB)
    save = pool.adapters.save(ANN, saver, SaveRequest(), NEXT)
    passed = pool.adapters.run(BOB, learner, PassRequest(data=batch(0)), NEXT)
    with pool.database.transaction() as session:
        session.execute(update(RequestRow).where(RequestRow.id == save.id).values(crashes=crashes))
    assert pool.finish(save).status == pool.finish(passed).status == "succeeded"
    assert pool.ended[-2:] == ([save.id, passed.id] if crashes else [passed.id, save.id])


def test_only_a_tenants_own_waits_beyond_the_limit_are_cut_short(pool, monkeypatch):
    monkeypatch.setattr(futures, "LONG_WAITS", 2)
    waiting, requests = futures.Futures(pool.database, pool.absent), {who: pool.create(who) for who in (ANN, BOB)}

    async def wait():
        tasks = [asyncio.create_task(waiting.wait(who, requests[who].id, 300)) for who in (BOB, ANN, ANN, ANN)]
        await tasks[-1]
        for request in requests.values():
            pool.finish(request)
        return [row.status for row in await asyncio.gather(*tasks)]

    assert asyncio.run(wait()) == ["succeeded"] * 3 + ["queued"]
