"""deploy/serve.yaml on two Ray nodes that share only PostgreSQL and S3. `test_two_nodes.py` runs this."""

import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from pissa_serve.clients import Client
from tests.actors.pissa.jobs import assert_reproduces
from tests.actors.training.oracle import ModelOracle
from tests.actors.training.pool import ADAM, assert_near, batch, read_state
from tests.deploy.nodes import HEAD, PROGRAMS, node_environment, start_head, start_worker
from tests.fixtures.record import copy
from tests.pissa_server import PLAIN_HTTP
from tests.postgres import database_url, postgresql_stopped
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_model

KEY = "tml-two-nodes"


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, **PLAIN_HTTP).is_success


def deploy(env, **args):
    config = yaml.safe_load((Path(__file__).parents[2] / "deploy/serve.yaml").read_text())
    config["applications"][0]["args"] |= args
    (path := Path(tempfile.gettempdir(), "serve.yaml")).write_text(yaml.safe_dump(config))
    subprocess.run([PROGRAMS / "serve", "deploy", "--address", f"http://{HEAD}:8265", path], env=env, check=True)


def test_two_nodes(s3_bucket, tmp_path):
    assert os.environ["TEST_SERVERS_HOST"] == HEAD, "only inside the namespaces"
    env = node_environment(PISSA_API_KEY=KEY, PISSA_DATABASE_URL=database_url(tmp_path, "postgresql"))
    copy(original := tiny_model("llama"), model := f"{s3_bucket}/model")
    start_head(env)
    eventually(lambda: answers(f"http://{HEAD}:8265/api/gcs_healthz"))  # the probes of deploy/kuberay
    worker, address = start_worker(2, env)
    with postgresql_stopped():  # Serve builds an application only once, so that must outwait the database
        deploy(env, **(settings := {"store": f"{s3_bucket}/store", "pools": [], "allow_hub": []}))
        logs = Path(tempfile.gettempdir(), "ray/session_latest/logs")
        eventually(lambda: any("waits to be deployed" in log.read_text() for log in logs.glob("worker-*.err")), 120)
    eventually(lambda: answers(f"http://{address}:52365/api/local_raylet_healthz"))
    eventually(lambda: answers(f"http://{HEAD}:8000/readyz"), 120)
    assert Path(original).exists() and not Path(f"/proc/{worker.pid}/root{original}").exists()
    client = Client(f"{HEAD}:8000", KEY)

    # A node has room for three ranks, so this tensor-parallel group must cross the network.
    job = client.submit_init(model, rank=4, tp=4)
    job.wait(200)
    assert job.manifest().verification.mean_error < 1e-4
    assert_reproduces(original, job.download(tmp_path / "artifact"))

    def ranks():
        [pool] = client.list_pools()
        return pool.ranks

    def nodes():
        first, second, third, fourth = (rank.node for rank in eventually(ranks, 120))
        assert first == second != third == fourth
        return {first, third}

    def state():
        saved = adapter.save().result()
        return read_state(client.download_checkpoint(saved, tmp_path / saved.id))

    client.start_pool(model, tp=2, ranks=4)
    adapter, before = client.create_adapter(model, job=job), nodes()
    oracle = ModelOracle(original, state(), 1.0)
    for step in range(3):
        assert adapter.forward_backward(batch(step)).result().loss == pytest.approx(
            oracle.backward(batch(step))[0], rel=1e-5
        )
        if step == 1:  # with a gradient pending
            worker.kill()
            deploy(env, **settings, max_stored_bytes=2**30)  # and the coordinator must take up a new setting
            start_worker(3, env)
        assert adapter.optim_step(**dict(ADAM)).result().grad_norm == pytest.approx(oracle.step(ADAM), rel=1e-4)
    assert_near(state(), oracle.state(), 1e-4)
    assert len(nodes() & before) == 1
