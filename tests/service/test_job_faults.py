"""Queueing, cancelling and dying, on real processes."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file
from sqlalchemy import select, update

from pissa_serve.actors.launch.machine import local_ranks
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients import Client
from pissa_serve.clients.errors import (
    ConflictError,
    JobCancelledError,
    QuotaError,
    RankError,
    StorageError,
    TooManyRequestsError,
    WaitTimeoutError,
)
from pissa_serve.service.records.quotas import stored_bytes
from pissa_serve.service.records.tables import JobRow
from tests.pissa_server import QUICK, Server, environment
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_model

RANK, REPLICA, DRIVER = "ray::RankActor", "ray::ServeReplica", "pissa_serve.service.commands.driver"
ALL_FREED = """
import ray
from tests.ray_cluster import eventually, live_placement_groups
ray.init()
assert ray.util.placement_group_table()
eventually(lambda: all(group["name"] for group in live_placement_groups()))  # only pools name theirs
"""


def wait_until_idle(server):
    eventually(lambda: not any(server.admin.list_init_jobs(status=each).jobs for each in ("queued", "running")))
    eventually(lambda: not server.processes(f"{RANK}.start"))


def rank_of(server, job, attempt, earlier=None):
    """An `earlier` attempt's rank may outlive its driver for a moment."""
    eventually(lambda: job.info().attempts == attempt, 120)
    return eventually(lambda: {*server.processes(f"{RANK}.start")} - {earlier}, 120).pop()


def test_a_job_is_tried_three_times_and_then_fails_by_name_with_nothing_left_behind(server, slow_ranks):
    wait_until_idle(server)
    job = server.admin.submit_init(tiny_model("llama"), **QUICK)
    (rank := rank_of(server, job, 1)).kill()
    rank = rank_of(server, job, 2, rank)
    server.processes(f"{DRIVER} {job.id}-2")[0].kill()
    rank = rank_of(server, job, 3, rank)
    rank.rlimit(psutil.RLIMIT_FSIZE, (200_000, 200_000))  # as a disk that fills up in mid-file
    with pytest.raises(StorageError, match=r"Cannot write to .*model\.safetensors.* 3 attempts"):
        job.wait(120)
    assert re.search("Attempt 1 failed.*Rank 0 died.*Attempt 2 failed.*driver died.*Writing", job.logs(), re.DOTALL)
    with pytest.raises(ConflictError, match="no artifact"):
        job.manifest()
    output = Path(job.info().output)
    left = [path for path in output.rglob("*") if path.is_file() and ".pissa-work" not in path.parts]
    assert left and all(path.parent.name != "residual" and load_file(path) for path in left), "only whole files"
    wait_until_idle(server)
    subprocess.run([sys.executable, "-c", ALL_FREED], env=environment(**server.ray_variables()), check=True)
    job.delete()
    eventually(lambda: not output.exists())


@pytest.mark.records
def test_a_job_outlives_the_api_and_a_rank_and_its_bytes_count_until_it_is_deleted(server, slow_ranks):
    def stored():
        with server.records() as session:
            return stored_bytes(session, key.tenant)

    wait_until_idle(server)
    client = Client(server.url, (key := server.new_key()).key, retries=30)
    job = client.submit_init(tiny_model("llama"), **QUICK)
    assert stored() == client.estimate_init(tiny_model("llama"), **QUICK).bytes_to_write
    rank = rank_of(server, job, 1)
    replicas = server.processes(REPLICA)
    assert len(replicas) == (2 if server.database_url else 1)
    for process in (*replicas, rank):
        process.kill()
    assert job.wait(180).attempts == 2
    output, files = Path(job.info().output), job.manifest().files
    assert stored() == sum((output / name).stat().st_size for name in files)

    with server.records() as session:
        session.execute(update(JobRow).where(JobRow.id == job.id).values(size=2**40))
    for call in (client.estimate_init, client.submit_init):
        with pytest.raises(QuotaError, match="would add"):
            call(tiny_model("llama"), **QUICK)
    assert server.pissa("jobs", "delete", job.id).stdout == f"Job {job.id}: deleted.\n"
    assert (stored(), output.exists(), client.list_init_jobs().jobs) == (0, False, ())
    assert client.estimate_init(tiny_model("llama"), **QUICK).matrices


@pytest.mark.records
def test_jobs_queue_in_order_while_the_ranks_are_busy_and_a_cancel_frees_them(server, slow_ranks):
    wait_until_idle(server)
    client = Client(server.url, server.new_key().key, retries=0)
    jobs = [client.submit_init(tiny_model("llama"), **QUICK | {"ranks": local_ranks()}) for _ in range(4)]
    try:
        rank = rank_of(server, jobs[0], 1)
        rank.suspend()  # as if deep in a computation, for as long as the test likes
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
        with pytest.raises(JobCancelledError):
            jobs[0].wait()
    finally:
        for job in reversed(jobs):
            job.cancel()


def test_sigterm_costs_a_job_nothing_sigkill_an_attempt_and_neither_leaves_a_process(tmp_path, s3_bucket):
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
    with first.records() as session:
        session.execute(update(JobRow).where(JobRow.id == doomed.id).values(status="running", attempts=3, failures=2))

    with Server(tmp_path, port=first.port, **variables) as second, second.slow_ranks():
        eventually(lambda: (now := interrupted.info().progress) and (now.stage, now.total) == ("decomposing", 84), 120)
        rank_of(second, queued, 1).suspend()
        assert interrupted.wait(0).attempts == 2
        assert "Attempt 1 failed, and another will follow: The server stopped" in interrupted.logs()
        assert (interrupted.download(tmp_path / "copy") / "residual/config.json").exists()
        with pytest.raises(RankError, match="3 attempts"):
            doomed.wait()

        output, ray_folder = queued.info().output, second.ray_folder()
        second.process.terminate()
        assert second.process.wait(60) == 0
        assert second.processes() == []
        assert not ray_folder.exists()
        assert "Traceback" not in second.log.read_text()
    with second.records() as session:
        rows = {row.id: row for row in session.scalars(select(JobRow))}
        assert (rows[interrupted.id].failures, rows[queued.id].failures, rows[queued.id].status) == (1, 0, "queued")
        assert re.search("Starting.*does not count", rows[queued.id].log, re.DOTALL)
    assert not list(open_store(output).list())
    assert not list(variables["HOME"].glob("*ray*"))
