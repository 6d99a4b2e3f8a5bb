"""What this machine offers to ranks. It can be asked before Ray starts."""

import math
import os
from pathlib import Path

import psutil

from pissa_serve.actors.launch.ray_internals import visible_gpus
from pissa_serve.clients.errors import LayoutError

CORES_RESOURCE = "pissa_cores"
"""A Ray resource by which a node that overstates its CPUs tells its real cores."""


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its control group's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota())))


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota, in cores, of this process's control group and those above it."""
    quotas = [_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us")]
    own = Path(next((line[3:] for line in _words(membership) if line.startswith("0::")), "/").lstrip("/"))
    quotas += [_words(root / group / "cpu.max") for group in (own, *own.parents)]
    return min((int(q[0]) / int(q[1]) for q in quotas if len(q) == 2 and q[0].isdigit()), default=math.inf)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def local_gpus() -> int:
    """The GPUs that an embedded Ray would find."""
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
        return 0  # spares a machine without a driver the import of Ray
    return visible_gpus()


def logical_cpus() -> int:
    """The CPUs that an embedded Ray announces. Ranks may share cores, so that any layout can be tried anywhere."""
    return max(32, 4 * usable_cores())


def local_ranks() -> int:
    """`available_ranks()` as an embedded Ray would answer it: the GPUs, or without any the cores."""
    return local_gpus() or usable_cores()


def interface_with(address: str) -> str | None:
    """The name of the network interface that has this address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, links in interfaces if any(link.address == address for link in links)), None)


def check_fit(ranks: int, *, gpus: int, cpus: int) -> None:
    """Refuse a number of ranks that a cluster of this size could never place."""
    if gpus and ranks > gpus:
        raise LayoutError(f"{ranks} ranks need a GPU each, but the cluster has {gpus}.")
    if ranks > cpus:
        raise LayoutError(f"{ranks} ranks do not fit: the cluster has room for {cpus}.")


def check_local_fit(ranks: int) -> None:
    """Refuse a number of ranks that an embedded Ray could never place."""
    check_fit(ranks, gpus=local_gpus(), cpus=logical_cpus())
