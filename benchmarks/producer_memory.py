"""A rank's memory as a model gets deeper, and the time for Qwen3-30B-A3B's layers. Linux only.

    python -m benchmarks.producer_memory [dense experts 30b] [--output s3://bucket/prefix]

Whole jobs run on Ray, without verification, on synthetic bf16 models in the temporary folder. `30b` needs 11 GB there.
A rank's idle size is its resident memory just before it decomposes; its peak is the most it holds until all is written.
The bound counts only slices of targeted matrices, not the far larger embedding that a rank also copies.
"""

import argparse
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.random_models import save_model
from benchmarks.shapes import QWEN, QWEN_30B
from benchmarks.timing import print_table
from pissa_serve.actors.pissa.plan import BUFFER_BYTES, InitPlan, plan_job
from pissa_serve.actors.pissa.tasks import BATCH_BYTES
from pissa_serve.actors.storage.s3_store import UPLOAD_BUFFER_BYTES
from pissa_serve.clients.schemas.init import InitRequest, Progress
from pissa_serve.clients.schemas.manifest import Manifest
from pissa_serve.service.hosting.embedded_ray import embedded_ray

MIB = 2**20
DENSE = QWEN | {"model_type": "qwen3", "intermediate_size": 3072, "tie_word_embeddings": True}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "num_experts": 32, "moe_intermediate_size": 512, "vocab_size": 49_152}
LAYERS_30B = 48
CASES = {
    "dense": ("Qwen3-0.6B's width, r=32", DENSE, (2, 20), {"rank": 32}),
    "experts": ("32 experts of 512×1024, r=16, EP=2", EXPERTS, (1, 10), {"rank": 16, "ep": 2}),
    "30b": ("Qwen3-30B-A3B's width, r=64, EP=2", QWEN_30B, (2,), {"rank": 64, "ep": 2}),
}


@dataclass(frozen=True)
class Run:
    plan: InitPlan
    manifest: Manifest
    idle: int
    peak: int

    @property
    def bound(self) -> int:
        """Idle, four fp32 slices, and the buffers that the manual states."""
        slices = (p.out_features * p.in_features // len(t.team) for t in self.plan.tasks for p in t.projections)
        uploads = UPLOAD_BUFFER_BYTES * self.plan.open_output().remote
        return self.idle + 4 * 4 * max(slices) + BATCH_BYTES + BUFFER_BYTES + uploads


def measure(fields: dict[str, Any], settings: dict[str, Any], prefix: str | None) -> Run:
    """Run a job and watch its ranks from outside. The rank that grew most is reported."""
    from pissa_serve.actors.launch.init_job import run_job

    idle: dict[int, int] = {}
    peak: dict[int, int] = {}

    def watch(progress: Progress) -> None:
        if progress.stage == "decomposing" and not idle:
            for pid in _rank_processes():
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the high-water mark
                idle[pid] = _status_bytes(pid, "VmRSS")
        if progress.stage == "writing":
            peak.update({pid: _status_bytes(pid, "VmHWM") for pid in idle})

    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"), fields)
        output = f"{prefix or folder}/{secrets.token_hex(4)}"
        plan = plan_job(InitRequest(model=f"{folder}/model", output=output, verify=False, ranks=2, **settings), 2)
        manifest = run_job(plan, on_progress=watch)
        for info in list((store := plan.open_output()).list()):
            store.delete(info.key)
    pid = max(idle, key=lambda pid: peak[pid] - idle[pid])
    return Run(plan, manifest, idle[pid], peak[pid])


def _rank_processes() -> Iterator[int]:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "RankActor" in " ".join(child.cmdline()):
                yield child.pid


def _status_bytes(pid: int, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def projection_rows(run: Run, layers: int) -> Iterator[list[object]]:
    """Decomposing is scaled by layers, and writing by bytes, since the embedding and the head are written once."""
    sizes = run.plan.weight_sizes()
    once = sum(entry.nbytes for name, entry in run.plan.source.tensors.items() if ".layers." not in name)
    written = sum(sizes.values())
    factors = {"decomposing": LAYERS_30B / layers, "writing": (once + (written - once) * LAYERS_30B / layers) / written}
    for stage, factor in factors.items():
        seconds = run.manifest.seconds[stage]
        yield [stage, f"{seconds:.1f} s", f"{seconds * factor / 60:.1f} min"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--output", help="a folder or S3 prefix to write below, in place of the temporary folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown case: {min(unknown)}")
    runs: dict[str, list[Run]] = {case: [] for case in arguments.cases}

    def rows() -> Iterator[list[object]]:
        for case, done in runs.items():
            title, fields, depths, settings = CASES[case]
            for layers in depths:
                done.append(run := measure(fields | {"num_hidden_layers": layers}, settings, arguments.output))
                estimate = run.idle + run.plan.estimate().solve_bytes_per_rank
                work = run.manifest.seconds["decomposing"] + run.manifest.seconds["writing"]
                sizes = [f"{size / MIB:.0f}" for size in (run.idle, run.peak, estimate, run.bound)]
                yield [
                    title,
                    layers,
                    *sizes,
                    f"{run.peak / done[0].peak - 1:+.1%}" if len(done) > 1 else "",
                    f"{work / layers:.1f} s",
                ]

    with embedded_ray():
        header = [
            "Model",
            "Layers",
            "Idle",
            "Peak",
            "Idle + dry run's estimate",
            "Bound",
            "Growth of the peak",
            "Time a layer",
        ]
        print_table("A rank's memory in MiB, on two ranks", header, rows())
    if "30b" in runs:
        [layers] = CASES["30b"][2]
        header = ["Stage", f"{layers} layers, measured", f"{LAYERS_30B} layers, a projection"]
        print_table("Qwen3-30B-A3B's shapes, r=64, on two ranks", header, projection_rows(runs["30b"][0], layers))


if __name__ == "__main__":
    main()
