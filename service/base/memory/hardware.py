"""The memory that ranks would have."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from pissa_serve.actors.launch.machine import local_gpus

GIB = 2**30
QUERY_SECONDS = 30


@dataclass(frozen=True)
class Hardware:
    gpus: int
    memory_bytes: int
    """Of each GPU. Without any, the host's, which all ranks share."""

    def __str__(self) -> str:
        return (
            f"{self.gpus} × {gib(self.memory_bytes)} of GPU memory"
            if self.gpus
            else f"{gib(self.memory_bytes)} of host memory"
        )


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def this_machine(gpus: int | None = None, of_cards: Callable[[list[int]], int] = max) -> Hardware | None:
    """None if the driver does not tell its GPUs' sizes. Of cards that differ, `of_cards` picks one.

    `gpus` is for a process from which Ray hides them.
    """
    if gpus := local_gpus() if gpus is None else gpus:
        sizes = gpu_sizes(_driver_report(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        return Hardware(gpus, of_cards(sizes)) if sizes else None
    return Hardware(0, host_memory())


def host_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's, or the tightest limit of this process's control group and those above it. Swap does not count."""
    own = Path(next((line[3:] for line in _text(membership).split() if line.startswith("0::")), "/").lstrip("/"))
    files = [root / "memory/memory.limit_in_bytes", *(root / group / "memory.max" for group in (own, *own.parents))]
    limits = [int(text) for text in map(_text, files) if text.isdigit()]
    return min([int(psutil.virtual_memory().total), *limits])


def gpu_sizes(report: str, visible: str | None) -> list[int]:
    """In bytes, from lines of `index, uuid, MiB`. `visible` lists indexes, or the beginnings of UUIDs."""
    names = [name.strip() for name in (visible or "").split(",") if name.strip()]
    sizes = []
    for index, uuid, mib in (cells for line in report.splitlines() if len(cells := line.split(", ")) == 3):
        if mib.isdigit() and (not names or index in names or uuid.startswith(tuple(names))):
            sizes.append(int(mib) * 2**20)
    return sizes


def _driver_report() -> str:
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=QUERY_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
