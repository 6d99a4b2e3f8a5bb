"""A server as it is deployed, on PostgreSQL and S3 and with mixing on, while those two come and go."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.chaos import OUTAGES, Trainee, deployed_victim, disturb
from pissa_serve.clients import Client
from pissa_serve.clients.errors import UnavailableError
from tests.actors.training.pool import assert_near, batch
from tests.pissa_server import Server, pissa
from tests.ray_cluster import eventually
from tests.service.pools.training import downloaded_state, train
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def victim(tmp_path_factory, s3_client):
    with deployed_victim(tmp_path_factory.mktemp("deployed"), s3_client, "snapshot_requests = 3") as running:
        yield running


def test_with_mixing_every_tenant_ends_as_if_alone_and_each_step_counts_once(victim):
    kinds = [*OUTAGES, "a rank", "the coordinator"]
    seconds, steps = disturb(victim, kinds, tenants=3, seed=0)
    assert set(seconds) == set(kinds) and steps >= 3 * 2 * len(kinds)
    assert victim.server.admin.list_pools()[0].settings.mixing


def test_while_the_store_fails_requests_say_why_and_others_go_on(victim):
    client = Client(victim.server.url, victim.server.new_key().key)
    saver, other = (client.create_adapter(tiny_model("llama"), rank=4) for _ in range(2))
    for each in (saver, other):
        train(each, batch(0))
    expected = downloaded_state(client, other.save().result())
    with victim.outage("a failing store"):
        save, later = saver.save(), saver.train_step(batch(1), learning_rate=0.01)
        eventually(lambda: victim.server.request("GET", f"/v1/futures/{save.id}?wait=1").status_code == 503)
        with pytest.raises(UnavailableError, match=f"The save {save.id} is kept.*Cannot write s3://"):
            save.result(timeout=3)
        assert train(other, batch(1))[1].step == 2
    assert later.result().step == 2
    assert_near(downloaded_state(client, save.result()), expected)


def test_a_backup_of_a_busy_server_restores_to_one_moment_of_it(victim, tmp_path):
    server, stop = victim.server, threading.Event()
    key, settings = server.new_key().key, ["--data-dir", server.data_dir, "--config", victim.config]
    trainee = Trainee(Client(server.url, key), 1)

    def keep_training():
        while not stop.is_set():
            trainee.step()

    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(keep_training)
        try:
            eventually(lambda: len(trainee.history) > 5)
            done = pissa("backup", tmp_path / "backup", *settings, **server.variables)
            assert done.returncode == 0, done.stdout + done.stderr
            steps = len(trainee.history)
            eventually(lambda: len(trainee.history) > steps + 1)
            checked = pissa("doctor", "--data", *settings, **server.variables)
        finally:
            stop.set()
        training.result()
    assert checked.returncode == 0, checked.stdout + checked.stderr

    done = pissa("restore", tmp_path / "backup", "--data-dir", tmp_path / "data")
    assert done.returncode == 0, done.stderr
    with Server(tmp_path, "--model", tiny_model("llama")) as restored:
        client = Client(restored.url, key)
        adapter = client.adapter(trainee.adapter.id)
        # The moment may lie in the middle of a step. A checkpoint without the gradient shows the last whole one.
        saved = adapter.save(optimizer=False).result()
        assert 5 < saved.step <= steps + 1 and restored.key == server.key
        twin = Trainee(client, 1)
        for _ in range(saved.step):
            twin.step()
        alone = twin.adapter.save(optimizer=False).result()
        assert_near(downloaded_state(client, saved), downloaded_state(client, alone))
