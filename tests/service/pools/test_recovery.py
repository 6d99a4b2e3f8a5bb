"""One server loses real processes, memory and files. The tests share it, and each leaves it running."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.chaos import KINDS, Victim, disturb
from pissa_serve.clients import Client
from pissa_serve.clients.errors import (
    ArtifactError,
    ConflictError,
    NotFoundError,
    QuotaError,
    RankError,
    TooLargeError,
)
from pissa_serve.service.records.quotas import stored_bytes
from tests.actors.training.pool import ADAM, assert_identical, batch, read_state
from tests.pissa_server import environment
from tests.ray_cluster import eventually
from tests.service.pools.training import state, train
from tests.tiny_models import tiny_model

SETTINGS = "max_adapters = 3\nmax_queued_tokens = 600000\nmax_queued_requests = 12\nmax_stored_bytes = 40000000"
POOL = "mixing = false\nmicro_batch_tokens = 32768\nsnapshot_requests = 5\ndeadline_seconds = 15\nidle_seconds = 3"
LIST_GROUPS = """
import json, ray
from pissa_serve.service.hosting.embedded_ray import embedded_ray
with embedded_ray():
    print(json.dumps([group["state"] for group in ray.util.placement_group_table().values()]))
"""


@pytest.fixture(scope="module")
def victim(tmp_path_factory, database_kind):
    with Victim(tmp_path_factory.mktemp("victim"), POOL, SETTINGS, database=database_kind) as running:
        yield running


@pytest.fixture
def client(victim):
    return Client(victim.server.url, victim.server.new_key().key)


def pool(victim):
    return victim.server.admin.list_pools()[0]


def ready_rank(victim):
    eventually(lambda: pool(victim).status == "ready", 120)
    [rank] = victim.server.processes("ray::RankActor")
    return rank


def placement_groups(victim):
    """The states of all that this Ray has ever had."""
    command = [sys.executable, "-c", LIST_GROUPS]
    return json.loads(subprocess.check_output(command, env=environment(**victim.server.ray_variables())))


def snapshots(victim, adapter):
    return victim.server.data_dir / "store" / "snapshots" / adapter.info().tenant / adapter.id


def left_memory(adapter):
    eventually(lambda: adapter.info().tier)
    eventually(lambda: not adapter.info().tier)


@pytest.mark.records
def test_after_any_kill_a_client_that_keeps_calling_ends_as_if_undisturbed(victim):
    seconds, steps = disturb(victim, KINDS[::-1], tenants=3, seed=0)
    assert set(seconds) == set(KINDS) and steps >= 3 * 2 * len(KINDS)
    assert placement_groups(victim) == ["CREATED"], "a new coordinator and new ranks take the places of the old"


def test_running_out_of_memory_is_retried_with_smaller_micro_batches(victim, client):
    adapter, data = client.create_adapter(tiny_model("llama"), rank=4), batch(0, (256,) * 128)
    train(adapter, batch(0))
    expected, rank = adapter.forward(data[:2]).result(), ready_rank(victim)
    rank.rlimit(psutil.RLIMIT_AS, (rank.memory_info().vms + 2**25,) * 2)
    passed = adapter.forward_backward(data).result()
    assert passed.logprobs[0] == pytest.approx(expected.logprobs[0], abs=1e-5) and len(passed.logprobs) == 128
    assert pool(victim).micro_batch_tokens == 8192


def test_a_request_that_hangs_and_then_kills_the_ranks_is_failed_alone(victim, client):
    adapter, twin = (client.create_adapter(tiny_model("llama"), rank=4) for _ in range(2))
    for each in (adapter, twin):
        each.forward_backward(batch(0)).result()
    poison, after, strikes = adapter.forward_backward(batch(1, (256,) * 2000)), adapter.optim_step(**dict(ADAM)), []
    checkpoints = victim.server.data_dir / "store" / "tenants" / adapter.info().tenant / "checkpoints"
    save = adapter.save()
    (leftover := checkpoints / save.id.replace("request", "checkpoint") / "half-written").parent.mkdir(parents=True)
    leftover.touch()
    while not poison.done():
        rank = ready_rank(victim)
        busy = rank.cpu_times().user + 0.5
        eventually(lambda rank=rank, busy=busy: poison.done() or rank.cpu_times().user > busy)
        if not poison.done():
            with victim.server.slow_ranks():
                strikes.append(rank.kill() if strikes else rank.suspend())
                eventually(lambda: pool(victim).status == "recovering")
    with pytest.raises(RankError, match="2 times over this request"):
        poison.result()
    assert len(strikes) >= 2 and after.result() == twin.optim_step(**dict(ADAM)).result()
    assert_identical(state(adapter), state(twin))
    assert Path(save.result().location) == leftover.parent and not leftover.exists()


def test_a_stream_of_saves_leaves_snapshots_a_turn(victim, client):
    adapter = client.create_adapter(tiny_model("llama"), rank=4)
    for _ in range(6):
        futures = [adapter.forward_backward(batch(0)), adapter.save(optimizer=False)]
    futures[-1].result()
    assert list(snapshots(victim, adapter).glob("*/checkpoint.json"))


def test_an_absurd_step_count_fails_only_its_load(victim):
    adapter = victim.server.admin.create_adapter(tiny_model("llama"), rank=4)
    saved = adapter.save().result()
    index = Path(saved.location, "checkpoint.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"step": 2**63 - 1}))
    with pytest.raises(ArtifactError, match="step"):
        adapter.load(saved).result()
    assert train(adapter, batch(0))[1].step == 1


@pytest.mark.records
def test_an_idle_adapter_leaves_memory_and_loses_nothing(victim, client):
    adapter, twin = (client.create_adapter(tiny_model("llama"), rank=4, init="pissa") for _ in range(2))
    adapter.forward_backward(batch(0))
    left_memory(adapter)
    twin.forward_backward(batch(0))
    for step in range(6):
        assert train(twin, batch(step)) == train(adapter, batch(step))
    left_memory(adapter)
    folder = snapshots(victim, adapter)
    assert len(list(folder.iterdir())) == 1
    adapter.delete()
    eventually(lambda: not folder.exists())


def test_a_damaged_snapshot_is_named_and_a_load_mends_the_adapter(victim, client):
    adapter = client.create_adapter(tiny_model("llama"), rank=4)
    train(adapter, batch(0))
    saved, expected = adapter.save().result(), adapter.forward(batch(0)).result()
    left_memory(adapter)
    [shard] = snapshots(victim, adapter).glob("*/*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(ArtifactError, match="is damaged"):
        adapter.forward(batch(0)).result()
    adapter.load(saved)
    assert adapter.forward(batch(0)).result() == expected


def waits(victim, future, reason):
    answer = eventually(
        lambda: (got := victim.server.request("GET", f"/v1/futures/{future.id}?wait=1")).is_error and got
    )
    assert answer.status_code == 503 and reason in answer.text, answer.text


def test_a_store_that_refuses_writes_holds_up_a_save_until_it_is_cancelled(victim, client):
    adapter = client.create_adapter(tiny_model("llama"), rank=4)
    obstacles = [snapshots(victim, adapter), victim.server.data_dir / "store" / "tenants" / adapter.info().tenant]
    for obstacle in obstacles:
        obstacle.parent.mkdir(parents=True, exist_ok=True)
        obstacle.touch()
    waits(victim, save := adapter.save(), "Cannot write")
    assert save.cancel()
    assert [train(adapter, batch(step))[1].step for step in range(4)] == [1, 2, 3, 4]
    assert client.list_checkpoints() == []
    for obstacle in obstacles:
        obstacle.unlink()
    left_memory(adapter)
    assert state(adapter)["step"] == 4


def test_an_in_flight_sampler_needs_no_store_and_keeps_its_weights_through_a_crash(victim, client):
    def drawn(sampler):
        return sampler.sample([1, 2, 3], max_tokens=6, seed=0, ignore_eos=True).result(120).samples

    adapter, twin = (client.create_adapter(tiny_model("llama"), rank=4) for _ in range(2))
    obstacle = victim.server.data_dir / "store" / "tenants" / adapter.info().tenant
    obstacle.parent.mkdir(parents=True, exist_ok=True)
    obstacle.touch()
    train(adapter, batch(0))
    before = drawn(sampler := adapter.sampler(in_flight=True))
    later = adapter.train_step(batch(1), **dict(ADAM))
    for process in victim.server.processes("ray::RankActor") + victim.server.processes("ray::Coordinator"):
        process.kill()
    obstacle.unlink()
    assert later.result().step == 2
    train(twin, batch(0))
    assert drawn(sampler) == before == drawn(twin.sampler()) != drawn(adapter.sampler())


def test_requests_outlast_a_store_that_is_unmounted_and_a_checkpoint_that_is_deleted(victim, client):
    adapter, store = client.create_adapter(tiny_model("llama"), rank=4), victim.server.data_dir / "store"
    train(adapter, batch(0))
    saved, expected = adapter.save().result(), adapter.forward(batch(0)).result()
    left_memory(adapter)
    away = store.rename(store.with_name("unmounted"))
    try:
        futures = [adapter.forward(batch(0)), adapter.train_step(batch(1), learning_rate=1), adapter.load(saved)]
        futures += [adapter.forward(batch(0)), client.sampler(tiny_model("llama"), saved).sample([1], max_tokens=2)]
        client.delete_checkpoint(saved)
        for future in futures[-2:]:
            waits(victim, future, "Is its disk mounted?")
        assert not store.exists()
    finally:
        away.rename(store)
    before, stepped, loaded, after, sampled = client.wait(futures)
    assert before == after == expected and (stepped.step, loaded.step, len(sampled.samples)) == (2, 1, 1)
    eventually(lambda: not Path(saved.location).exists())


def test_a_queue_outlasts_a_stop_and_a_start_with_less_room(victim, client):
    admin, model, long = victim.server.admin, tiny_model("llama"), batch(0, (200,))
    first = admin.start_pool(model, name="shrinking", mixing=False, micro_batch_tokens=32768, gap_seconds=600)
    adapter, twin = (client.create_adapter(name, rank=4) for name in ("shrinking", model))
    for each in (adapter, twin):
        train(each, long)
    foreign = twin.save().result()  # its load must fail: no later start of the pool could mend it
    index = json.loads((file := Path(foreign.location, "checkpoint.json")).read_text())
    file.write_text(json.dumps(index | {"base": index["base"] | {"fingerprint": "0" * 64}}))
    with victim.server.slow_ranks():  # so that nothing runs, and no snapshot replaces the log, before the stop
        rank = max(victim.server.processes("ray::RankActor"), key=psutil.Process.create_time)
        rank.kill()
        futures = [adapter.train_step(long, **dict(ADAM)), adapter.save()]
        futures.append(client.sampler("shrinking").sample(long[0].tokens, max_tokens=2))
        futures.append(adapter.load(foreign))
        assert admin.stop_pool(first.id).queued_requests == 4
    assert victim.server.request("DELETE", f"/v1/adapters/{adapter.id}").status_code == 202

    admin.start_pool(model, name="shrinking", device_bytes=1000, max_sequence_tokens=100)
    waits(victim, futures[1], "device_bytes")
    waits(victim, futures[2], "max_sequence_tokens")
    admin.stop_pool(first.id)
    admin.start_pool(model, name="shrinking", mixing=False, micro_batch_tokens=32768, max_sequence_tokens=100)
    assert futures[0].result() == twin.train_step(long, **dict(ADAM)).result()
    assert_identical(read_state(futures[1].result().location), state(twin))
    assert futures[2].cancel()
    with pytest.raises(ArtifactError, match="The checkpoint belongs to"):
        futures[3].result()
    eventually(lambda: [each.id for each in client.list_adapters()] == [twin.id])
    admin.stop_pool(first.id)
    eventually(lambda: len(victim.server.processes("ray::RankActor")) == 1)


@pytest.mark.records
def test_quotas_refuse_quickly_and_bind_only_their_tenant(victim):
    server, model = victim.server, tiny_model("llama")
    client = Client(server.url, key := server.new_key().key)
    adapters = [client.create_adapter(model, rank=32, init="pissa") for _ in range(3)]
    with pytest.raises(QuotaError, match="3 adapters"):
        client.create_adapter(model, rank=1)
    with pytest.raises(TooLargeError, match="may queue 600,000"):
        adapters[0].forward(batch(0, (256,) * 2400))
    with server.records() as session:
        reserved = stored_bytes(session, adapters[0].info().tenant)

    def step(seq):
        return server.request("POST", f"/v1/adapters/{adapters[0].id}/optim-step?seq={seq}", key, json=dict(ADAM))

    assert [step(seq).status_code for seq in range(2, 15)] == [202] * 12 + [429]
    assert step(14).headers["Retry-After"] == "1"
    assert Client(server.url, server.new_key().key).create_adapter(model, rank=1).optim_step(0).result().step == 0
    assert step(1).status_code == 202, "what all others wait for must get in"

    with pytest.raises(QuotaError, match="of its 40,000,000 bytes"):
        for _ in range(100):
            saved = adapters[0].save().result()
    assert reserved == pytest.approx(3 * saved.size, rel=0.05)
    assert reserved + sum(each.size for each in client.list_checkpoints()) <= 40_000_000
    client.delete_checkpoint(saved)
    assert adapters[0].save(optimizer=False).result().size < saved.size


def test_a_stopped_pool_keeps_its_adapters_for_another_layout_and_refuses_other_weights(victim, client, tmp_path):
    admin, model = victim.server.admin, Path(shutil.copytree(tiny_model("llama"), tmp_path / "model"))
    first = admin.start_pool(model, name="movable")
    with pytest.raises(ConflictError, match="other settings"):
        admin.start_pool(model, name="movable", tp=2)
    adapter, doomed = (client.create_adapter("movable", rank=4, init="pissa") for _ in range(2))
    twin = client.create_adapter(tiny_model("llama"), rank=4, init="pissa")
    for each in (adapter, twin):
        train(each, batch(0))
        each.forward_backward(batch(1)).result()
    assert admin.stop_pool(first.id).status == "stopped"
    with pytest.raises(ConflictError, match="is stopped"):
        adapter.forward(batch(0))
    doomed.delete()
    with pytest.raises(NotFoundError):
        doomed.info()

    admin.start_pool(tiny_model("llama", seed=1), name="movable", wait=False)
    with pytest.raises(ArtifactError, match="made for other weights"):
        adapter.forward(batch(0)).result()
    admin.stop_pool(first.id)
    assert admin.start_pool(model, name="movable", tp=2).id == first.id
    assert train(adapter, batch(2))[1].grad_norm == pytest.approx(train(twin, batch(2))[1].grad_norm, rel=1e-4)
    admin.stop_pool(first.id)
    eventually(lambda: len(victim.server.processes("ray::RankActor")) == 1)
    eventually(lambda: [state for state in placement_groups(victim) if state != "REMOVED"] == ["CREATED"])


def test_sigterm_snapshots_what_is_unsaved_and_results_and_samplers_expire(victim, client):
    adapter = client.create_adapter(tiny_model("llama"), rank=4)
    folder, pending = snapshots(victim, adapter), adapter.forward_backward(batch(0))
    pending.result()
    victim.server.process.terminate()
    assert victim.server.process.wait(120) == 0
    [index] = folder.glob("*/checkpoint.json")
    assert "grad" in json.loads(index.read_text())["kinds"]
    eventually(lambda: not victim.server.processes())

    victim.variables.update(PISSA_RESULT_SECONDS=6, PISSA_SAMPLER_SECONDS=6)
    victim.start()
    assert adapter.optim_step(**dict(ADAM)).result().step == 1
    frozen = Path(client.checkpoint(adapter.sampler().checkpoint).location)
    eventually(
        lambda: not frozen.exists() and victim.server.request("GET", f"/v1/futures/{pending.id}").status_code == 404
    )
    assert state(adapter)["step"] == 1
