"""The solver beside `torch.linalg.svd` and Unsloth's method, on each kind of matrix in a layer and on their sum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.gpu_check.sizes import Model, Sizes, sizes
from benchmarks.gpu_check.table import Row, attempt, report
from benchmarks.matrices import best_fit, distance, synthetic
from benchmarks.randomized_svd import randomized_svd
from benchmarks.timing import in_turns
from pissa_serve.actors.svd import pissa_factors, top_triplets

MOST_TOGETHER = 64
"""Experts in one call of ours."""
MOST_FOR_SVD = 2
"""Both peers take them one at a time."""


@dataclass(frozen=True)
class Kind:
    name: str
    shape: tuple[int, int]
    count: int
    """In a layer."""


def kinds(model: Model) -> list[Kind]:
    config = model.config
    widths = {
        "q and o": (config["num_attention_heads"] * config["head_dim"], 2),
        "k and v": (config["num_key_value_heads"] * config["head_dim"], 2),
    }
    if "num_experts" in config:
        widths["experts"] = config["moe_intermediate_size"], 3 * config["num_experts"]
    else:
        widths["MLP"] = config["intermediate_size"], 3
    hidden = config["hidden_size"]
    return [Kind(name, (max(hidden, width), min(hidden, width)), count) for name, (width, count) in widths.items()]


def measure(kind: Kind, chosen: Sizes, device: str) -> tuple[dict[str, float], list[float]]:
    """Each contender's seconds for a matrix, and how far our B·A and Unsloth's are from that of an SVD in fp64."""
    rank = chosen.solver_rank
    signs = torch.randint(2, (min(kind.count, MOST_TOGETHER), 1, kind.shape[1]), device=device) * 2 - 1
    matrices = (synthetic(*kind.shape).to(device) * signs).bfloat16()
    few = matrices[:MOST_FOR_SVD]
    expected: list[Tensor] = []

    def full_svd() -> None:
        expected.extend(torch.linalg.svd(matrix.float(), full_matrices=False).S for matrix in few)

    found = top_triplets(matrices, rank)
    if any(route.endswith("+cpu") for route in found.routes):
        raise RuntimeError("The solver fell back on the CPU.")
    [left, *_], [right, *_] = pissa_factors(found, 1)
    u, s, v = randomized_svd(few[0], rank)
    best = best_fit(few[0], rank)
    errors = [distance((left.to(device), right.to(device)), best), distance((u * s, v.T), best)]
    contenders = {
        "ours": lambda: top_triplets(matrices, rank),
        "svd": full_svd,
        "unsloth": lambda: [randomized_svd(matrix, rank) for matrix in few],
    }
    seconds = in_turns(contenders, chosen.rounds, once=["svd"])
    # This only shows that both did the same job. The tests hold the solver to an SVD in fp64.
    torch.testing.assert_close(found.s[: len(few)], torch.stack(expected)[:, :rank].cpu(), rtol=5e-3, atol=0)
    return {name: time / len(matrices if name == "ours" else few) for name, time in seconds.items()}, errors


def compare(check: str, seconds: dict[str, float], svd_target: str = "", errors: list[float] | None = None) -> None:
    """Report a row for each peer."""
    ms = {name: f"{time * 1e3:,.1f} ms" for name, time in seconds.items()}
    ratios = {name: f"{time / seconds['ours']:.1f}×" for name, time in seconds.items()}
    mine, theirs = [f", error {error:.0e}" for error in errors] if errors else ["", ""]
    report(Row(check, ms["ours"], f"`torch.linalg.svd`, {ms['svd']}", ratios["svd"], svd_target))
    report(Row(check, ms["ours"] + mine, f"Unsloth's method, {ms['unsloth']}{theirs}", ratios["unsloth"], "1×"))


def main() -> None:
    chosen, device = sizes(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.linalg.svd(torch.randn(256, 128, device=device), full_matrices=False)  # loads the library
    for model in chosen.models.values():
        layer = []
        for kind in kinds(model):
            check = f"{model.name}: solving {kind.name}, {kind.shape[0]}×{kind.shape[1]}, each"
            with attempt(check):
                seconds, errors = measure(kind, chosen, device)
                compare(check, seconds, errors=errors)
                layer.append({name: kind.count * time for name, time in seconds.items()})
        if len(layer) == len(kinds(model)):
            summed = {name: sum(seconds[name] for seconds in layer) for name in layer[0]}
            compare(f"{model.name}: solving a layer, summed from those", summed, "20×")


if __name__ == "__main__":
    main()
