"""Placement on nodes that declare GPUs. Ray does not look for the cards, and nothing here computes on them."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from pissa_serve.actors.launch.gpu_environment import ALLOCATOR_VARIABLES
from pissa_serve.actors.launch.machine import local_gpus
from pissa_serve.actors.launch.rank_group import RankGroup, _RemoteRank
from pissa_serve.actors.launch.reservation import Reservation, available_ranks, release_lasting
from pissa_serve.clients.errors import LayoutError, RankError
from pissa_serve.service.hosting.embedded_ray import LOOPBACK
from pissa_serve.service.hosting.ray_reaper import MARK
from tests.ray_cluster import eventually, live_placement_groups

pytestmark = pytest.mark.skipif(local_gpus() > 0, reason="needs a head without GPUs: set CUDA_VISIBLE_DEVICES=")
WORKER = "tests.actors.launch.rank_workers:Worker"
NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


@contextmanager
def gpu_node(gpus, **variables):
    """A second node of the embedded Ray, with that Ray's HOME and within its reaper's reach. Gives its id."""
    head = ray._private.worker.global_worker.node
    folder = Path(head.get_temp_dir_path())
    size = {"num_cpus": gpus, "num_gpus": gpus, "object_store_memory": 2**27}
    ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0, "dashboard_agent_listen_port": 0}
    options = RayParams(
        gcs_address=head.gcs_address, node_ip_address=LOOPBACK, include_log_monitor=False, **size, **ports
    )
    with patch.dict(os.environ, {"HOME": str(folder / "home"), MARK: str(folder)}):
        for name in ("CUDA_VISIBLE_DEVICES", *ALLOCATOR_VARIABLES):
            os.environ.pop(name, None)
        os.environ.update(variables)
        node = Node(options, head=False, shutdown_at_exit=False, spawn_reaper=False)
    try:
        eventually(lambda: ray.cluster_resources().get("GPU") == gpus)
        yield node.node_id
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
        eventually(lambda: "GPU" not in ray.cluster_resources())


def ranks_in(reservation, count):
    """What each rank actor has settled by the time it is first called."""

    def settled(actor):
        return {"node": actor.node(), "device": actor._gpu, **os.environ}

    actors = [_RemoteRank.options(**reservation.options(rank)).remote(rank, count) for rank in range(count)]
    return ray.get([actor.__ray_call__.remote(settled) for actor in actors], timeout=120)


def test_a_pools_gpus_stay_its_own_through_lost_ranks_and_lost_nodes(ray_cluster):
    try:
        with gpu_node(2):
            with pytest.raises(RankError, match=r"(?i)cuda"):
                RankGroup(1, WORKER, reservation="pool")
            [held] = eventually(live_placement_groups)
            assert (held["state"], available_ranks()) == ("CREATED", 1)
            with pytest.raises(LayoutError, match="pools hold 1 of the 2 GPUs"):
                Reservation(2)

        with pytest.raises(RankError, match="No answer in time"):  # though the head has CPUs to spare
            RankGroup(1, WORKER, reservation="pool", timeout=1)
        with gpu_node(1) as replacement:
            [rank] = ranks_in(Reservation(1, name="pool"), 1)
            assert [group["placement_group_id"] for group in live_placement_groups()] == [held["placement_group_id"]]
    finally:
        release_lasting(["pool"])
    eventually(lambda: not live_placement_groups())
    assert (rank["node"], rank["device"], rank["CUDA_VISIBLE_DEVICES"]) == (replacement, 0, "0")
    assert (rank["NVIDIA_TF32_OVERRIDE"], rank["PYTORCH_CUDA_ALLOC_CONF"]) == ("0", "expandable_segments:True")


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"CUDA_VISIBLE_DEVICES": "5,3", "PYTORCH_ALLOC_CONF": "mine"}, [("3", 0), ("5", 0)]),
        ({"CUDA_VISIBLE_DEVICES": "5,3", NOSET: "1", "PYTORCH_CUDA_ALLOC_CONF": "mine"}, [("5,3", 0), ("5,3", 1)]),
        ({NOSET: "1", "PYTORCH_CUDA_ALLOC_CONF": ""}, [(None, 0), (None, 1)]),
    ],
)
def test_each_rank_finds_its_own_gpu_and_keeps_the_operators_allocator(ray_cluster, variables, devices):
    with gpu_node(2, **variables):
        reservation = Reservation(2)
        try:
            ranks = ranks_in(reservation, 2)
        finally:
            reservation.leave()
    assert sorted((rank.get("CUDA_VISIBLE_DEVICES"), rank["device"]) for rank in ranks) == devices
    for name in ALLOCATOR_VARIABLES:
        assert {rank.get(name) for rank in ranks} == {variables.get(name)}
