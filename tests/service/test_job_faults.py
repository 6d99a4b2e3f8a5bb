"""Queueing, cancelling and dying, on real processes."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pissa_serve.actors.machine import local_ranks
from pissa_serve.clients import Client
from pissa_serve.clients.errors import (
    ConflictError,
    JobCancelledError,
    RankError,
    TooManyRequestsError,
    WaitTimeoutError,
)
from tests.pissa_server import QUICK, Server, environment
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_model

RANK, DRIVER = "ray::RankActor", "pissa_serve.service.jobs.driver"
ALL_FREED = """
import ray
from tests.ray_cluster import eventually, live_placement_groups
ray.init()
assert ray.util.placement_group_table()
eventually(lambda: not live_placement_groups())
"""


def wait_until_idle(server):
    eventually(lambda: not server.admin.list_init_jobs(status="running").jobs and not server.processes(RANK))


def frozen_rank(server):
    """Stands for a rank that is deep in a computation, for as long as the test likes."""
    rank = eventually(lambda: server.processes(RANK), 120)[0]
    rank.suspend()
    return rank


def test_a_dead_rank_a_dead_driver_and_a_cancel_each_end_the_job_and_free_its_ranks(server):
    endings = [
        (lambda job, rank: rank.kill(), RankError, "Rank 0 died"),
        (lambda job, rank: server.processes(f"{DRIVER} {job.id}")[0].kill(), RankError, "driver died"),
        (lambda job, rank: job.cancel(), JobCancelledError, "cancelled"),
    ]
    for end, kind, message in endings:
        wait_until_idle(server)
        job = server.admin.submit_init(tiny_model("llama"), **QUICK)
        end(job, eventually(lambda: server.processes(f"{RANK}.start"), 120)[0])
        with pytest.raises(kind, match=message):
            job.wait(60)
        wait_until_idle(server)
        assert not Path(job.info().output, "manifest.json").exists()
        assert "Starting" in job.logs()
        with pytest.raises(ConflictError, match="no artifact"):
            job.manifest()
    subprocess.run([sys.executable, "-c", ALL_FREED], env=environment(**server.ray_variables()), check=True)


def test_jobs_queue_in_order_while_the_ranks_are_busy(server):
    wait_until_idle(server)
    client = Client(server.url, server.new_key().key, retries=0)
    jobs = [client.submit_init(tiny_model("llama"), **QUICK | {"ranks": local_ranks()}) for _ in range(4)]
    try:
        rank = frozen_rank(server)
        assert [job.info().status for job in jobs] == ["running", "queued", "queued", "queued"]
        assert "Starting" in jobs[0].logs()
        with pytest.raises(WaitTimeoutError, match="queued"):
            jobs[1].wait(0)
        with pytest.raises(TooManyRequestsError):
            client.submit_init(tiny_model("llama"), **QUICK)

        first = client.list_init_jobs(limit=3)
        rest = client.list_init_jobs(limit=3, after=first.next)
        assert [job.id for job in first.jobs + rest.jobs] == [job.id for job in reversed(jobs)]
        assert rest.next is None

        assert jobs[1].cancel().status == "cancelled"
        jobs[0].cancel()
        eventually(lambda: jobs[2].info().status == "running")
        assert [job.info().status for job in jobs] == ["cancelled", "cancelled", "running", "queued"]
        eventually(lambda: not rank.is_running())
    finally:
        for job in reversed(jobs):
            job.cancel()


def test_jobs_are_taken_up_after_sigkill_and_no_way_of_stopping_leaves_a_process(tmp_path, s3_bucket):
    variables = {"PISSA_STORE": f"{s3_bucket}/store", "PISSA_API_KEY": "tml-chosen", "HOME": tmp_path / "home"}
    variables["HOME"].mkdir()
    slow = tiny_model("llama", "bfloat16", hidden_size=512, intermediate_size=1024, num_hidden_layers=12)
    with Server(tmp_path, **variables) as first:
        interrupted = first.admin.submit_init(slow, rank=128, ranks=local_ranks(), verify=False)
        queued, doomed = (first.admin.submit_init(tiny_model("llama"), **QUICK) for _ in range(2))
        eventually(lambda: first.processes(RANK), 120)
        ray_folder = first.ray_folder()
        first.process.kill()
        eventually(lambda: not first.processes(), 30)
        assert not ray_folder.exists()
    with closing(sqlite3.connect(first.data_dir / "pissa.db")) as database, database:
        database.execute("UPDATE init_jobs SET status = 'running', attempts = 3 WHERE id = ?", [doomed.id])

    with Server(tmp_path, port=first.port, **variables) as second:
        seen = []
        assert interrupted.wait(300, on_update=lambda job: seen.append(job.progress)).attempts == 2
        assert any(progress and progress.stage == "decomposing" and progress.total == 84 for progress in seen)
        assert "stopped during attempt 1" in interrupted.logs()
        assert (interrupted.download(tmp_path / "copy") / "residual/config.json").exists()
        with pytest.raises(RankError, match="3 attempts"):
            doomed.wait()

        eventually(lambda: queued.info().status != "queued")
        ray_folder = second.ray_folder()
        assert second.interrupt() == 0
        assert second.processes() == []
        assert not ray_folder.exists()
        assert "Traceback" not in second.log.read_text()
    with closing(sqlite3.connect(first.data_dir / "pissa.db")) as database:
        [(status,)] = database.execute("SELECT status FROM init_jobs WHERE id = ?", [queued.id])
    assert status in ("running", "succeeded")  # not blamed for the shutdown
    assert not list(variables["HOME"].glob("*ray*"))
