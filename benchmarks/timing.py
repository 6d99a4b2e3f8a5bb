"""Time contenders in turns, and print Markdown tables that name the hardware."""

import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")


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


def warmed_up(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """`in_turns`, after two turns that are not timed, in which kernels compile and allocators grow."""
    in_turns(contenders, 2)
    return in_turns(contenders, rounds)


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    """For contenders that do not fit in memory together."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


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
