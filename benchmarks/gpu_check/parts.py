"""Runs each part of the check in a process of its own, so that a crash or a hang costs only that part."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.table import Row, rows_in

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Part:
    name: str
    arguments: Sequence[str]
    """Python's."""
    share: float
    """Of the time, against the other parts' shares."""


PARTS = [
    Part("tests", ["-m", "benchmarks.gpu_check.correctness", "torch"], 5),
    Part("transformer-engine", ["-m", "benchmarks.gpu_check.correctness", "transformer-engine"], 3),
    Part("solver", ["-m", "benchmarks.gpu_check.solver"], 2),
    Part("dense", ["-m", "benchmarks.gpu_check.engine", "dense"], 3),
    Part("moe", ["-m", "benchmarks.gpu_check.engine", "moe"], 4),
]


def environment(scratch: Path, site: Path, device: str) -> dict[str, str]:
    """One card or none, no network, and every file that libraries leave behind in `scratch`."""
    (site / "pissa_serve").mkdir(parents=True)
    for folder in ("actors", "clients", "service"):
        (site / "pissa_serve" / folder).symlink_to(ROOT / folder)
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")}
    if device == "cuda":
        inherited["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    else:
        inherited |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # tiny shapes gain nothing from threads
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "",  # or each process would compile the wheels anew
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "NO",  # or transformers would fetch kernels from the Hub
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TMPDIR": str(scratch),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "HYPOTHESIS_STORAGE_DIRECTORY": str(scratch / "hypothesis"),
    }


def run_parts(parts: Sequence[Part], variables: Mapping[str, str], logs: Path, deadline: float) -> Iterator[list[Row]]:
    """Each part's rows. What time a part leaves over goes to those after it."""
    for index, part in enumerate(parts):
        seconds = max(0, deadline - time.monotonic()) * part.share / sum(later.share for later in parts[index:])
        print(f"{part.name}: at most {seconds:.0f} s", file=sys.stderr, flush=True)
        yield _run(part, variables, logs / f"{part.name}.log", seconds)


def _run(part: Part, variables: Mapping[str, str], log: Path, seconds: float) -> list[Row]:
    with log.open("w") as file:
        command = [sys.executable, *part.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=file, stderr=file, start_new_session=True)
    try:
        status = process.wait(seconds)
        fault = f"ended with status {status}" if status else None
    except subprocess.TimeoutExpired:
        fault = f"stopped after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the ranks that it started
        process.wait()
    rows = rows_in(log.read_text(errors="replace"))
    if fault:
        rows.append(Row(f"The rest of `{part.name}`", f"{fault}; see {log.name}", failed=True))
    return rows
