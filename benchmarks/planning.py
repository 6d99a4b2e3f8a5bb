"""What `pissa plan` says that a rank needs, beside the most that it then holds. Linux only.

    python -m benchmarks.planning [cpu card]

`cpu` starts a real server, and reads each rank's peak resident memory. `card` counts the tensors on the tests'
simulated GPU, which has no runtime, no allocator's gaps and no kernels' workspaces. The models are synthetic.
"""

import argparse
import functools
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.local_trainer import random_batch
from benchmarks.random_models import save_model
from benchmarks.timing import print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.models.layouts import resolve_layout
from pissa_serve.clients.schemas.layout import LayoutOptions
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.service.base.memory.adapters import AdapterSize
from pissa_serve.service.base.memory.fit import RankMemory, Work, try_layout
from pissa_serve.service.base.memory.hardware import Hardware
from pissa_serve.service.commands.plan.model import read_model
from tests.actors.training.pool import run_pool
from tests.pissa_server import Server
from tests.second_device import card, run_on_second_device

MIB, RANK = 2**20, 16
TOKENS = {"cpu": 1024, "card": 256}
SHRUNK = {"cpu": 1, "card": 8}
"""The simulated GPU multiplies slowly, so its models are narrower. It has no fixed cost that this would distort."""


def configuration(model: str, kind: str) -> dict[str, Any]:
    widths = {"vocab_size": 16_384, "hidden_size": 1024, "head_dim": 128}
    fields = {"model_type": "qwen3", "num_hidden_layers": 6, "num_attention_heads": 16, "num_key_value_heads": 8}
    if model == "Dense":
        widths["intermediate_size"] = 3072
    else:
        widths["moe_intermediate_size"] = 512
        fields |= {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4}
    return fields | {name: width // SHRUNK[kind] for name, width in widths.items()}


@dataclass(frozen=True)
class Case:
    model: str
    dtype: Any
    tenants: int = 1
    init: Any = "lora"
    recompute: bool = False
    degrees: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        layout = [f"{axis.upper()}={degree}" for axis, degree in self.degrees.items()]
        return ", ".join(
            [self.model, self.dtype, *layout, f"{self.tenants} × {self.init}", *["recomputing"] * self.recompute]
        )

    @property
    def spec(self) -> AdapterSpec:
        return AdapterSpec(LoraSettings(rank=RANK), self.init)


CASES = (
    Case("Dense", "float32", 2, "pissa"),
    Case("Dense", "bfloat16"),
    Case("Dense", "bfloat16", recompute=True),
    Case("Dense", "bfloat16", degrees={"tp": 2}),
    Case("Dense", "bfloat16", 2, degrees={"pp": 2}),
    Case("Experts", "float32", 2, "pissa"),
    Case("Experts", "bfloat16"),
    Case("Experts", "bfloat16", recompute=True),
    Case("Experts", "bfloat16", degrees={"ep": 2}),
)


def estimated(case: Case, folder: Path, kind: str) -> RankMemory:
    """The fullest rank, with the budgets that the runs below are given."""
    base = read_model(str(folder), None, case.dtype).base
    layout = resolve_layout(LayoutOptions(**case.degrees), base.outline, 1)
    work = Work(base, AdapterSize(base.outline, case.spec), case.tenants, TOKENS[kind])
    # Where nothing fits, the estimate is for just the work that was asked about.
    option = try_layout(work, Hardware(int(kind == "card"), 0), layout, case.recompute)
    return max(option.memory, key=lambda rank: rank.total)


def batches(case: Case, kind: str) -> list[Any]:
    """A full micro-batch for every stage and replica."""
    return random_batch(case.degrees.get("pp", 1) * case.degrees.get("ep", 1), TOKENS[kind], 16_384 // SHRUNK[kind])


def peak_on_cpus(case: Case, folder: Path) -> int:
    flags = [word for axis, degree in case.degrees.items() for word in (f"--{axis}", degree)]
    arguments = ["--model", folder, "--dtype", case.dtype, *flags, *["--recompute"] * case.recompute]
    arguments += ["--micro-batch-tokens", TOKENS["cpu"]]
    with tempfile.TemporaryDirectory() as data, Server(Path(data), *arguments) as server:
        adapters = [server.admin.create_adapter(folder, rank=RANK, init=case.init) for _ in range(case.tenants)]
        for adapter in [*adapters, adapters[0]]:
            adapter.train_step(batches(case, "cpu"), learning_rate=1e-4).result()
        server.admin.sampler(folder).sample([1] * (TOKENS["cpu"] - 8), max_tokens=8, ignore_eos=True).result()
        return max(map(_high_water_mark, server.processes("RankActor")))


def _high_water_mark(process: psutil.Process) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


def peak_on_card(case: Case, folder: Path) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"dtype": case.dtype, "recompute": case.recompute, "layout": case.degrees}
        settings |= {"micro_batch_tokens": TOKENS["card"], "max_sequence_tokens": TOKENS["card"]}
        return run_pool(folder, Path(scratch), _train_on_card, case, run=run_on_second_device, **settings)


def _train_on_card(pool: Any, case: Case) -> int:
    from pissa_serve.actors.distributed.agreement import largest

    card.runs_kernels = False
    for tenant in range(case.tenants):
        pool.create(str(tenant), case.spec)
    for tenant in [*range(case.tenants)] * 2:  # the second pass finds a gradient pending
        pool.backward(str(tenant), batches(case, "card"))
    return largest(card.peak_bytes)


def rows(kind: str, folder_of: Any) -> Iterator[list[object]]:
    for case in CASES:
        if (kind, case.model, case.init) == ("cpu", "Experts", "pissa"):
            continue  # decomposing its 576 experts' matrices takes longer than all other cases together
        folder = folder_of(case.model, kind)
        estimate = estimated(case, folder, kind)
        if kind == "card":
            parts = [estimate.base, estimate.adapters, estimate.activations]
            peak = peak_on_card(case, folder)
        else:
            parts = [estimate.runtime, estimate.base, estimate.adapters, estimate.activations, estimate.cache]
            peak = peak_on_cpus(case, folder)
        yield [case, *(f"{size / MIB:,.0f}" for size in (*parts, sum(parts), peak)), f"{sum(parts) / peak - 1:+.0%}"]


def main() -> None:
    tables = {
        "cpu": ("A CPU rank's memory in MiB", ["Runtime", "Base", "Adapters", "Activations", "Cache"]),
        "card": ("Tensors on a simulated GPU, in MiB", ["Base", "Adapters", "Activations"]),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(tables), help=f"any of: {', '.join(tables)}")
    kinds = parser.parse_args().kinds
    if unknown := set(kinds) - tables.keys():
        parser.error(f"unknown kind: {min(unknown)}")
    with tempfile.TemporaryDirectory() as models:

        @functools.cache
        def folder_of(model: str, kind: str) -> Path:
            save_model(folder := Path(models, f"{model}-{kind}"), configuration(model, kind))
            return folder

        for kind in kinds:
            title, parts = tables[kind]
            print_table(title, ["Case", *parts, "Estimate", "Peak", "Error"], rows(kind, folder_of))


if __name__ == "__main__":
    main()
