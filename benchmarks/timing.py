"""Time contenders in turns, and print Markdown tables that name the hardware."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch


def in_turns(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 3, *, once: Iterable[str] = ()
) -> dict[str, float]:
    """Return each contender's median wall seconds. Those named in `once` are too slow to repeat.

    Taking turns spreads a machine's drift over all contenders alike.
    """
    slow = set(once)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, run in contenders.items():
            if name not in slow or turn == rounds // 2:
                start = _now()
                run()
                seconds[name].append(_now() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    """One line on the processor, any GPUs and the software."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    gpus = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "no GPU"
    processor = names[0] if names else platform.machine()
    return f"{processor}, {cores()} cores, {gpus}; Python {platform.python_version()}, torch {torch.__version__}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table under a heading. Rows appear as they are produced."""
    print(f"\n### {title}\n\n*{hardware()}*\n")
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
