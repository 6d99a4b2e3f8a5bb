"""The solver beside PEFT's own PiSSA routine, on the same cores or GPUs.

    python -m benchmarks.decomposition [smollm2 granite 8b sharded memory]
    torchrun --nproc-per-node 2 -m benchmarks.decomposition

On a CPU we run as the product does, one single-threaded rank per core, each with whole matrices; PEFT gets the same
cores as threads. On GPUs the ranks share out the matrices for both. Both produce the factors and the residual.
`benchmarks.unsloth` has a faster peer.
"""

import argparse
import cProfile
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from peft.tuners.lora.layer import _pissa_decomposition
from torch import Tensor

from benchmarks import matrices
from benchmarks.allocations import peak_bytes
from benchmarks.matrices import PER_8B_LAYER, best_fit, distance
from benchmarks.timing import cores, in_turns, print_table
from pissa_serve.actors.svd import pissa_factors, top_triplets, working_bytes
from pissa_serve.actors.svd.rows import Rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROWS = ["smollm2", "granite", "8b", "sharded", "memory"]
Row = list[object]
Factors = tuple[Tensor, Tensor]


def ours(weight: Tensor, rank: int) -> Factors:
    left, right = (factor[0].to(DEVICE) for factor in pissa_factors(top_triplets(weight[None], rank, device=DEVICE), 1))
    residual = weight.to(DEVICE, torch.float32, copy=True)
    residual.addmm_(left, right, alpha=-1)
    return left, right


def peft(method: str, weight: Tensor, rank: int) -> Factors:
    # PEFT sees a wide weight as it is stored.
    if weight.stride(1) != 1:
        left, right = peft(method, weight.T, rank)
        return right.T, left.T
    right, left, _ = _pissa_decomposition(weight.to(DEVICE, torch.float32), rank, 1.0, method)
    return left, right


def compare(name: str, weights: list[Tensor], rank: int, rounds: int) -> tuple[Row, dict[str, float]]:
    """Time the three contenders. A lone matrix stands for one on each rank, so its time is that of a full machine."""
    me, count, lone = dist.get_rank(), dist.get_world_size(), len(weights) == 1
    weights = sorted(weights, key=Tensor.numel)
    mine = weights if lone else weights[me::count]

    def shared_out(solve: Callable[[Tensor, int], Factors]) -> None:
        for weight in mine:
            solve(weight, rank)
        dist.barrier()

    def threaded(solve: Callable[[Tensor, int], Factors]) -> None:
        if me == 0:
            with _all_cores():
                for weight in weights:
                    solve(weight, rank)
        dist.barrier()

    peer = threaded if DEVICE.type == "cpu" else shared_out
    solvers = {"ours": ours, "niter": partial(peft, "pissa_niter_16")}
    contenders = {
        "ours": partial(shared_out, ours),
        "niter": partial(peer, solvers["niter"]),
        "exact": partial(peer, partial(peft, "pissa")),
    }
    dist.barrier()
    seconds = in_turns(contenders, rounds, once=["exact"])
    if lone:
        seconds = {key: time / count if key == "ours" or peer is shared_out else time for key, time in seconds.items()}
    sample = weights[:: max(1, len(weights) // 8)] if me == 0 else []
    errors = [0.0, 0.0]
    for weight in sample:
        with _all_cores():
            best = best_fit(weight.to(DEVICE), rank)
        errors = [max(e, distance(s(weight, rank), best)) for e, s in zip(errors, solvers.values(), strict=True)]
    return [name, rank, *_times(seconds), *(f"{error:.0e}" for error in errors)], seconds


@contextmanager
def _all_cores() -> Iterator[None]:
    torch.set_num_threads(cores())
    yield
    torch.set_num_threads(1)


def _times(seconds: dict[str, float]) -> list[str]:
    beside = [f"{seconds[key]:.3g} s ({seconds[key] / seconds['ours']:.1f}×)" for key in ("exact", "niter")]
    return [f"{seconds['ours']:.3g} s", *beside]


def speed_rows(chosen: list[str], rounds: int) -> Iterator[Row]:
    if "smollm2" in chosen:
        yield compare("SmolLM2-135M, all 210 matrices", matrices.smollm2(), 32, rounds)[0]
    if "granite" in chosen:
        weights = matrices.granite_experts()
        yield compare(f"Granite experts, {len(weights)} matrices", weights, 16, rounds)[0]
    if "8b" in chosen:
        layer = dict.fromkeys(["ours", "niter", "exact"], 0.0)
        for (m, n), times in PER_8B_LAYER.items():
            row, seconds = compare(f"Qwen3-8B shape, {m}×{n}, per matrix", [matrices.synthetic(m, n)], 64, rounds)
            layer = {key: time + times * seconds[key] for key, time in layer.items()}
            yield row
        yield ["Qwen3-8B layer, summed from those", 64, *_times(layer), "", ""]


def sharded_rows(rounds: int) -> Iterator[Row]:
    me, count = dist.get_rank(), dist.get_world_size()

    def solve(weight: Tensor | None, group: dist.ProcessGroup | None = None) -> None:
        if weight is not None:
            top_triplets(weight[None], 64, group=group, device=DEVICE)
        dist.barrier()

    for m, n in PER_8B_LAYER:
        weight = matrices.synthetic(m, n)
        together = partial(solve, weight.tensor_split(count)[me], dist.group.WORLD)
        with ExitStack() as stack:
            names = "all_reduce", "reduce", "broadcast"
            spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
            together()
        sent = sum(call.args[0].nbytes for spy in spies for call in spy.call_args_list)
        # Ranks that exchange nothing show what the machine allows: its cores share caches and memory.
        contenders = {"one": partial(solve, weight if me == 0 else None), "apart": partial(solve, weight)}
        one, apart, many = in_turns(contenders | {"many": together}, rounds).values()
        serial = _serial_share(weight) if me == 0 else 1
        dist.barrier()
        ratios = f"{one / many:.2f}×", f"{1 / (serial + (1 - serial) / count):.2f}×", f"{count * one / apart:.2f}×"
        yield [f"{m}×{n}", f"{one:.3g} s", f"{many:.3g} s", *ratios, _mib(sent), _mib(weight.nbytes)]


def _serial_share(weight: Tensor) -> float:
    """The part of one rank's time that is not spent on its rows, and so stays with the leader."""
    with cProfile.Profile() as profile:
        top_triplets(weight[None], 64, device=DEVICE)
    seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
    on_rows = (
        Rows.__init__,
        Rows.pack,
        Rows.times,
        Rows.transposed_times,
        Rows.times_gram,
        Rows.gram,
        Rows.squared_norm,
    )
    return 1 - sum(seconds.get(method.__code__, 0) for method in on_rows) / seconds[top_triplets.__code__]


def memory_rows() -> Iterator[Row]:
    for m, n, rank in [(1536, 576, 32), (2048, 768, 64), *((*shape, 64) for shape in PER_8B_LAYER)]:
        weight = matrices.synthetic(m, n)
        for name, stored in [("fp32", weight), ("bf16, transposed", weight.T.bfloat16().contiguous().T)]:
            extra = peak_bytes(partial(top_triplets, stored[None], rank, device=DEVICE), DEVICE)
            estimate = working_bytes(m, n, rank, by_rows=stored.is_contiguous())
            ratio = (stored.nbytes + extra) / weight.nbytes
            yield [f"{m}×{n}", name, rank, _mib(extra), _mib(estimate), f"{ratio:.2f}"]


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def run(me: int, count: int, meeting: str, chosen: list[str], rounds: int) -> None:
    if DEVICE.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", me)))
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", meeting, rank=me, world_size=count)
    for solve in (ours, partial(peft, "pissa"), partial(peft, "pissa_niter_16")):
        solve(matrices.synthetic(512, 512), 16)

    def report(title: str, header: list[str], rows: Iterator[Row]) -> None:
        if me == 0:
            print_table(title, header, rows)
        else:
            list(rows)

    if {"smollm2", "granite", "8b"} & set(chosen):
        header = ["Weights", "r", "Ours", "PEFT `pissa`", "PEFT `pissa_niter_16`", "Our B·A error", "`niter_16`'s"]
        report(f"Decomposition on {count} ranks", header, speed_rows(chosen, rounds))
    if "sharded" in chosen:
        header = [
            "Shape",
            "One rank",
            f"{count} ranks",
            "Speed-up",
            "Its limit",
            "A matrix each",
            "Exchanged",
            "Gathering in fp32",
        ]
        report("One matrix sharded by rows, r=64", header, sharded_rows(rounds))
    if "memory" in chosen and me == 0:
        header = ["Shape", "Input", "r", "Solver's peak", "Estimate", "With the input, in fp32 slices"]
        print_table("The solver's memory", header, memory_rows())
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not set(arguments.rows) <= set(ROWS) or arguments.rounds < 1:
        parser.error(f"choose rows from {', '.join(ROWS)}, and at least one round")
    settings = arguments.rows or ROWS, arguments.rounds
    if dist.is_torchelastic_launched():
        run(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", *settings)
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    count = torch.cuda.device_count() or cores()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (count, Path(folder, "store").as_uri(), *settings), count)


if __name__ == "__main__":
    main()
