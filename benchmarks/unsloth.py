"""The solver beside the randomized SVD that Unsloth uses for PiSSA, in about two minutes of one core.

    python -m benchmarks.unsloth [smollm2 granite 8b experts]

Both get the same weight and one thread, and produce the factors and the residual. They take turns on each matrix, and
only CPU time counts, so other work on the machine slows both alike. `scripts/gpu-check` compares them on a GPU.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks import matrices
from benchmarks.matrices import PER_8B_LAYER, best_fit, distance
from benchmarks.randomized_svd import randomized_svd
from benchmarks.timing import print_table
from pissa_serve.actors.svd import pissa_factors, top_triplets

ROWS = ["smollm2", "granite", "8b", "experts"]
HEADER = ["Weights", "r", "Ours", "Unsloth's method", "Our B·A error", "Its error"]
Row = list[object]
Factors = tuple[Tensor, Tensor]


def ours(weight: Tensor, rank: int) -> Factors:
    [left], [right] = pissa_factors(top_triplets(weight[None], rank), 1)
    weight.to(torch.float32, copy=True).addmm_(left, right, alpha=-1)
    return left, right


def unsloth(weight: Tensor, rank: int) -> Factors:
    # One fp32 copy serves the solver and becomes the residual.
    residual = weight.to(torch.float32, copy=True)
    u, s, v = randomized_svd(residual, rank)
    left, right = u * s.sqrt(), (v * s.sqrt()).T.contiguous()
    residual.addmm_(left, right, alpha=-1)
    return left, right


def timed(weight: Tensor, rank: int, rounds: int) -> tuple[list[float], list[Factors]]:
    """Each contender's median CPU seconds, and its factors."""
    seconds, factors = {ours: [], unsloth: []}, {}
    for _ in range(rounds):
        for solve, times in seconds.items():
            start = time.thread_time()
            factors[solve] = solve(weight, rank)
            times.append(time.thread_time() - start)
    return [statistics.median(times) for times in seconds.values()], list(factors.values())


def row(name: str, rank: int, seconds: Tensor, errors: Tensor | None = None) -> Row:
    mine, theirs = seconds.tolist()
    shown = ["", ""] if errors is None else [f"{error:.0e}" for error in errors.tolist()]
    return [name, rank, f"{mine:.3g} s", f"{theirs:.3g} s ({theirs / mine:.2f}×)", *shown]


def real_row(name: str, weights: list[Tensor], rank: int, rounds: int) -> Row:
    """Times are summed. Errors are the worst over every eleventh matrix, which takes in every kind."""
    seconds, errors = [], []
    for index, weight in enumerate(weights):
        times, results = timed(weight, rank, rounds)
        seconds.append(times)
        if index % 11 == 0:
            best = best_fit(weight, rank)
            errors.append([distance(factors, best) for factors in results])
    return row(name, rank, torch.tensor(seconds).sum(0), torch.tensor(errors).amax(0))


def measure_synthetic(m: int, n: int, rank: int, rounds: int) -> tuple[Tensor, Tensor]:
    """Both times and both errors. The best fit is known from how the matrix is made."""
    seconds, results = timed(matrices.synthetic(m, n), rank, rounds)
    best = matrices.synthetic(m, n, rank).double()
    return torch.tensor(seconds), torch.tensor([distance(factors, best) for factors in results])


def rows(chosen: list[str], rounds: int) -> Iterator[Row]:
    if "smollm2" in chosen:
        yield real_row("SmolLM2-135M, all 210 matrices", matrices.smollm2(), 32, rounds)
    if "granite" in chosen:
        yield real_row("Granite experts, 192 matrices", matrices.granite_experts(), 16, rounds)
    for rank in (64, 16) if "8b" in chosen else ():
        layer = torch.zeros(2)
        for (m, n), count in PER_8B_LAYER.items():
            seconds, errors = measure_synthetic(m, n, rank, rounds)
            layer += count * seconds
            yield row(f"Qwen3-8B shape, {m}×{n}", rank, seconds, errors)
        yield row("Qwen3-8B layer, summed from those", rank, layer)
    if "experts" in chosen:
        yield row("Qwen3-30B-A3B's expert shape, 2048×768", 64, *measure_synthetic(2048, 768, 64, rounds))
        yield real_row("A Granite layer's stacked experts, 32768×1024", [matrices.granite_stack(12)], 16, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not set(arguments.rows) <= set(ROWS) or arguments.rounds < 1:
        parser.error(f"choose rows from {', '.join(ROWS)}, and at least one round")
    torch.set_num_threads(1)
    timed(matrices.synthetic(512, 512), 16, rounds=1)  # loads the libraries
    print_table("CPU time on one thread", HEADER, rows(arguments.rows or ROWS, arguments.rounds))


if __name__ == "__main__":
    main()
