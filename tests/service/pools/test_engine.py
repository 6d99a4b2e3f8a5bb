"""The engine on real ranks and a real log, advanced call by call, so that the order of events is certain."""

import time
from pathlib import Path

import pytest
import ray

from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.training import Loss, StepRequest
from pissa_serve.service.pools import exports
from pissa_serve.service.pools.engine import Engine
from pissa_serve.service.pools.inbox import Released
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.ranks import Ranks
from pissa_serve.service.records.notices import Accepted
from pissa_serve.service.records.payloads import Pass, Source, pack_payload
from tests.actors.training.pool import ADAM, assert_identical, batch, read_state
from tests.service.pools.log import RealLog

EXPORT = SaveRequest(format="peft", name="latest", overwrite=True)
STEP, STRICT = StepRequest(**dict(ADAM)), StepRequest(**dict(ADAM), strict=True)


def a_pass(seed, step=None):
    return Pass.of(Columns.of(batch(seed, (40, 30, 50))), Loss(), step=step)


class Pool(RealLog):
    """A coordinator's parts without its thread."""

    def __init__(self, folder):
        super().__init__(folder)
        self.ranks = Ranks(self.plan, str(folder / "spill"), lambda: False)
        self.engine = Engine(self.settings, self.plan, self.ranks, self.journal, 64)

    def until(self, done):
        """The calls that it took."""
        self.engine.pool.next_tick, made = 0, []
        while not done():
            made.append(self.engine.advance())
        return made

    def finish(self, request):
        self.until(lambda: request.id in self.ended)
        return self.row(request)

    def adapter(self, tenant="ann"):
        return self.finish(self.create(tenant)).adapter

    def state(self, adapter):
        return read_state(self.result(self.finish(self.send(adapter, "save", SaveRequest())))["location"])

    def folder(self, save):
        return Path(self.settings.home(save.tenant), "checkpoints", save.id.replace("request", "checkpoint"))


@pytest.fixture(scope="module")
def pool(ray_cluster, tmp_path_factory):
    made = Pool(tmp_path_factory.mktemp("engine"))
    yield made
    made.engine.close()
    made.ranks.close()


def test_a_late_export_fails_by_name_and_leaves_no_file(pool, monkeypatch):
    monkeypatch.setattr(exports, "SLOW_DEADLINES", 0)
    monkeypatch.setattr(exports, "_remote_export", ray.remote(num_cpus=0, max_retries=0)(lambda *_: time.sleep(600)))
    late = pool.send(pool.adapter(), "save", EXPORT)
    assert "missed its deadline" in pool.finish(late).error["message"]
    pool.until(lambda: not pool.engine.pool.writes)
    assert not pool.folder(late).exists()


def test_an_adapters_next_export_begins_when_the_last_has_ended(pool):
    adapter = pool.adapter()
    first, _, second = (
        pool.send(adapter, *request)
        for request in (("save", EXPORT), ("train_step", a_pass(0, STEP)), ("save", EXPORT))
    )
    made = pool.until(lambda: second.id in pool.ended)
    assert [pool.result(save)["step"] for save in (first, second)] == [0, 1]
    stages = [(type(call), call.requests[0].id) for call in made if isinstance(call, calls.BeginWrite | calls.Publish)]
    assert stages == [(kind, save.id) for save in (first, second) for kind in (calls.BeginWrite, calls.Publish)]


@pytest.mark.parametrize("when", ["after its first piece", "before its commit"])
def test_a_step_that_is_cancelled_while_it_runs_has_changed_nothing(pool, when):
    adapter, twin = pool.adapter(), pool.adapter()
    for each in (adapter, twin):
        pool.finish(pool.send(each, "train_step", a_pass(0, STEP)))
        pool.finish(pool.send(each, "forward_backward", a_pass(1)))
    unwanted, state = pool.send(adapter, "train_step", a_pass(2, STEP)), pool.engine.pool
    pool.until(lambda: unwanted.id in state.requests and state.requests[unwanted.id].results)
    pool.until(lambda: when == "after its first piece" or state.endings)
    pool.cancel(unwanted)
    steps = [pool.finish(pool.send(each, "optim_step", STRICT)) for each in (adapter, twin)]
    assert pool.row(unwanted).error["code"] == "cancelled"
    assert pool.result(steps[0]) == pool.result(steps[1]) and pool.result(steps[0])["passes"] == 1
    assert_identical(pool.state(adapter), pool.state(twin))


@pytest.mark.parametrize("kind", ["save", "load"])
def test_a_save_or_a_load_that_is_cancelled_while_it_is_written_leaves_nothing(pool, kind):
    adapter = pool.adapter()
    earlier = pool.result(pool.finish(pool.send(adapter, "save", SaveRequest())))["location"]
    pool.finish(pool.send(adapter, "train_step", a_pass(0, STEP)))
    expected = pool.state(adapter)
    unwanted = pool.send(adapter, kind, SaveRequest() if kind == "save" else Source(location=earlier))
    pool.until(lambda: pool.engine.pool.writes)
    place = Path(pool.engine.pool.writes[0].location)
    pool.cancel(unwanted)
    assert pool.finish(unwanted).error["code"] == "cancelled"
    pool.until(lambda: not pool.engine.pool.writes)
    assert not place.exists()
    assert_identical(pool.state(adapter), expected)


def test_a_strict_step_that_dropped_its_gradient_does_so_in_a_replay_too(pool):
    adapter, twin = pool.adapter(), pool.adapter()
    pool.send(adapter, "forward_backward", a_pass(0))
    pool.cancel(pool.send(adapter, "forward_backward", a_pass(1)))
    refused = pool.finish(pool.send(adapter, "train_step", a_pass(2, STRICT)))
    assert "no step was taken" in refused.error["message"]
    unwanted = pool.send(adapter, "train_step", a_pass(3, STEP))
    pool.until(lambda: pool.engine.pool.endings)
    pool.cancel(unwanted)  # which has the adapter rebuilt
    for each in (adapter, twin):
        assert pool.result(pool.finish(pool.send(each, "train_step", a_pass(4, STRICT))))["passes"] == 1
    assert_identical(pool.state(adapter), pool.state(twin))


def test_the_count_of_passes_outlasts_an_adapters_stay_in_memory(pool):
    adapter = pool.adapter()
    for seed in range(3):
        pool.finish(pool.send(adapter, "forward_backward", a_pass(seed)))
    pool.engine.inbox.put(Released(adapter))
    pool.until(lambda: adapter not in pool.engine.pool.queues)
    assert pool.result(pool.finish(pool.send(adapter, "optim_step", STRICT)))["passes"] == 3


def test_a_notice_that_comes_after_its_request_has_run_is_passed_over(pool):
    adapter, payload = pool.adapter(), a_pass(0, STEP)
    ran = pool.finish(pool.send(adapter, "train_step", payload))
    pool.engine.inbox.put(Accepted(ran.id, "ann", adapter, ran.seq, ran.kind, ran.tokens, 1, pack_payload(payload)))
    assert pool.state(adapter)["step"] == 1
