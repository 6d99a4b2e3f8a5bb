"""Room on the cluster for a group of ranks: a Ray placement group."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pissa_serve.actors.launch.fork_server import RANK_EXECUTABLE
from pissa_serve.actors.launch.machine import CORES_RESOURCE, check_fit
from pissa_serve.actors.launch.placement import bundle_size
from pissa_serve.clients.errors import LayoutError

_LASTING = "pissa-pool-"


class Reservation:
    """One place for each rank, with a GPU if the cluster has any. `together` is as in `bundle_size`.

    One with a `name` lasts until `release_lasting`, whatever becomes of its ranks, their nodes or its maker. Asking for
    that name again gives the same places. So nothing else can take them, and lost GPUs are awaited.
    """

    def __init__(self, ranks: int, together: Iterable[int] = (), name: str | None = None) -> None:
        self._lasting = name is not None
        kept = _lasting_groups().get(name) if name else None
        self._group = _handle(kept) if kept else _reserve(ranks, together, name)
        bundle = self._group.bundle_specs[0]
        self._size, self._gpu = int(bundle["CPU"]), bool(bundle.get("GPU"))

    def options(self, rank: int) -> dict[str, Any]:
        """What puts an actor in this rank's place."""
        bundle = PlacementGroupSchedulingStrategy(self._group, rank // self._size)
        options = {"num_cpus": 1, "num_gpus": int(self._gpu), "scheduling_strategy": bundle}
        if not self._gpu and RANK_EXECUTABLE in os.environ:
            options["runtime_env"] = {"py_executable": os.environ[RANK_EXECUTABLE]}
        return options

    def leave(self) -> None:
        """Free the places, unless they are to last."""
        if not self._lasting:
            remove_placement_group(self._group)


def release_lasting(names: Iterable[str]) -> None:
    """Free those of these reservations that exist."""
    groups = _lasting_groups()
    for name in groups.keys() & set(names):
        remove_placement_group(_handle(groups[name]))


def available_ranks() -> int:
    """How many ranks the connected cluster runs at full speed: its spare GPUs, or without any its real cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(node.get("GPU", 0) for node in nodes)
    cores = sum(node.get(CORES_RESOURCE, node.get("CPU", 0)) for node in nodes)
    return max(1, int(gpus - _held("GPU").total() if gpus else cores))


def check_cluster_fit(ranks: int) -> None:
    """Refuse a number of ranks that the connected cluster could never place."""
    total = ray.cluster_resources()
    check_fit(ranks, gpus=int(total.get("GPU", 0)), cpus=int(total.get("CPU", 0)))
    resource = "GPU" if "GPU" in total else "CPU"
    if ranks > total[resource] - (held := _held(resource).total()):
        raise LayoutError(f"{ranks} ranks do not fit: pools hold {held} of the {total[resource]:.0f} {resource}s.")


def _reserve(ranks: int, together: Iterable[int], name: str | None) -> Any:
    check_cluster_fit(ranks)
    gpu = "GPU" in ray.cluster_resources()
    size = bundle_size(ranks, together, _room("GPU" if gpu else "CPU"))
    bundles = [{"CPU": float(size), "GPU": float(size * gpu)} for _ in range(ranks // size)]
    if name is None:
        return placement_group(bundles, "PACK")
    return placement_group(bundles, "PACK", _LASTING + name, lifetime="detached")


def _lasting_groups() -> dict[str, Any]:
    """By name. Ray's own look-up by name sees only the caller's namespace."""
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    return {group["name"].removeprefix(_LASTING): group for group in groups if group["name"].startswith(_LASTING)}


def _handle(group: dict[str, Any]) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group["placement_group_id"])))


def _held(resource: str) -> Counter[str]:
    """What lasting groups have reserved on each node, and waiting would therefore never free."""
    held: Counter[str] = Counter()
    for group in _lasting_groups().values():
        for index, bundle in group["bundles"].items():
            held[group["bundles_to_node_id"][index]] += int(bundle.get(resource, 0))
    return held


def _room(resource: str) -> list[int]:
    """How many ranks each node could take."""
    held, nodes = _held(resource), [node for node in ray.nodes() if node["Alive"]]
    return [int(min(n["Resources"].get(name, 0) for name in (resource, "CPU"))) - held[n["NodeID"]] for n in nodes]
