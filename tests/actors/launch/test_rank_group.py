import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from huggingface_hub import constants

from pissa_serve.actors.launch import watchdog
from pissa_serve.actors.launch.machine import cpu_quota, local_gpus, local_ranks, logical_cpus, usable_cores
from pissa_serve.actors.launch.rank_group import RankGroup
from pissa_serve.actors.launch.reservation import available_ranks
from pissa_serve.clients.errors import JobCancelledError, LayoutError, ModelError, RankError, StorageError
from tests.actors.launch.rank_workers import Method
from tests.ray_cluster import eventually, live_placement_groups

WORKER = "tests.actors.launch.rank_workers:Worker"


@pytest.fixture
def group(ray_cluster):
    with RankGroup(2, WORKER, 10) as ranks:
        yield ranks
    assert not live_placement_groups()


def test_ranks_share_a_process_group_and_report_progress(group, tmp_path):
    assert group.call(Method("total")) == [(0, 21), (1, 21)]
    for rank in group.call(Method("describe")):
        assert rank["threads"] == max(1, usable_cores() // 2)
        assert {ip.removeprefix("::ffff:") for ip in rank["listeners"]} <= {"127.0.0.1", "::1"}
        assert rank["home"] != Path.home()
        assert rank["hub"] == (constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH)
        assert rank["aws"] == (Path.home() / ".aws").resolve()

    heard = {0: [], 1: []}

    def listen(rank, value):
        heard[rank].append(value)
        (tmp_path / "gate").touch()  # the call ends only if a report arrives while it runs

    group.call(Method("count", str(tmp_path / "gate")), on_progress=listen)
    assert heard == {0: ["first", "last"], 1: ["first", "last"]}

    with pytest.raises(ModelError, match="refused by all"):
        group.call(Method("refuse"))
    with pytest.raises(StorageError, match="Rank 1: the disk is full"):
        group.call(Method("store"))
    assert group.call(Method("total")) == [(0, 21), (1, 21)]
    with pytest.raises(RankError, match="from rank 1"):
        group.call(Method("fail", "hang"), timeout=2)


def test_a_frozen_rank_is_found_in_a_call_without_a_deadline(group, monkeypatch):
    monkeypatch.setattr(watchdog, "FROZEN_SECONDS", 1)
    frozen = psutil.Process(group.call(Method("describe"))[1]["pid"])
    frozen.suspend()
    try:
        with pytest.raises(RankError, match="Rank 1 has shown no sign of life"):
            group.call(Method("total"), on_progress=print)
    finally:
        with suppress(psutil.NoSuchProcess):
            frozen.kill()


def test_ranks_that_are_stuck_in_one_call_are_found_and_one_that_waits_for_a_working_peer_is_not(group, monkeypatch):
    monkeypatch.setattr(watchdog, "STUCK_SECONDS", 3)
    group.call(Method("outwork", 5), on_progress=print)
    with pytest.raises(RankError, match=r"at work \(1\) have been stuck in one call"):
        group.call(Method("fail", "hang"), on_progress=print)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("refuse", ModelError, "a bad tensor"),
        ("crash", RankError, "Rank 1 failed: .*no convergence"),
        ("die", RankError, "Rank 1 died"),
    ],
)
def test_the_root_cause_is_raised_while_a_peer_waits_in_a_collective(group, how, kind, message):
    pids = [rank["pid"] for rank in group.call(Method("describe"))]
    with pytest.raises(kind, match=message):
        group.call(Method("fail", how))
    assert not live_placement_groups()
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
    with pytest.raises(RankError, match="stopped"):
        group.call(Method("total"))


@pytest.mark.skipif(local_gpus() > 0, reason="needs CPU ranks: set CUDA_VISIBLE_DEVICES=")
def test_cpu_ranks_are_forks_that_draw_their_own_numbers_and_die_with_their_stand_in(group):
    first, second = group.call(Method("describe"))
    assert (first["parent"], first["title"]) == ("pissa fork server", "ray::RankActor.call")
    assert first["draw"] != second["draw"]
    forks = [psutil.Process(rank["pid"]) for rank in (first, second)]
    forks[0].suspend()
    [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
    for child in raylet.children():
        if child.status() != psutil.STATUS_ZOMBIE and "stand_in.py" in " ".join(child.cmdline()):
            child.kill()
    eventually(lambda: not any(fork.is_running() for fork in forks))
    with pytest.raises(RankError, match="died"):
        group.call(Method("total"))


def test_a_failed_or_cancelled_start_frees_the_placement_group(ray_cluster, monkeypatch):
    monkeypatch.setattr("pissa_serve.actors.launch.rank_group.POLL_SECONDS", 60)  # every call ends within one wait
    with pytest.raises(ModelError, match="negative"):
        RankGroup(1, WORKER, -1)
    with pytest.raises(JobCancelledError):
        RankGroup(1, WORKER, cancelled=lambda: True)
    assert not live_placement_groups()


def test_the_cluster_offers_its_real_size_and_refuses_what_never_fits(ray_cluster):
    assert available_ranks() == local_ranks()
    with pytest.raises(LayoutError, match="ranks"):
        RankGroup(logical_cpus() + 1, WORKER)


@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a GPU")
def test_gpu_ranks_reduce_on_both_devices(ray_cluster):
    with RankGroup(1, WORKER, 3) as group:
        assert group.call(Method("total", "cuda")) == group.call(Method("total", "cpu")) == [(0, 3)]


def test_the_caller_needs_no_torch():
    code = "import sys, pissa_serve.actors.launch.rank_group; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "max 100000"}, float("inf")),
        ({"cpu.max": "800000 100000", "a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_the_tightest_control_group_quota_counts(tmp_path, files, quota):
    for name, text in (files | {"membership": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == quota
