"""The solver beside `torch.linalg.svd`, on each kind of matrix in a layer and summed over the layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.gpu_check.sizes import Model, Sizes, sizes
from benchmarks.gpu_check.table import Row, attempt, report
from benchmarks.matrices import synthetic
from benchmarks.timing import in_turns
from pissa_serve.actors.svd import top_triplets

MOST_TOGETHER = 64
"""Experts in one call of ours."""
MOST_FOR_SVD = 2
"""It takes them one at a time."""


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


def seconds_per_matrix(kind: Kind, chosen: Sizes, device: str) -> tuple[float, float]:
    """Ours and the SVD's, whose singular values must agree."""
    signs = torch.randint(2, (min(kind.count, MOST_TOGETHER), 1, kind.shape[1]), device=device) * 2 - 1
    matrices = (synthetic(*kind.shape).to(device) * signs).bfloat16()
    few = matrices[:MOST_FOR_SVD]
    expected: list[Tensor] = []

    def full_svd() -> None:
        expected.extend(torch.linalg.svd(matrix.float(), full_matrices=False).S for matrix in few)

    found = top_triplets(matrices, chosen.solver_rank)
    if any(route.endswith("+cpu") for route in found.routes):
        raise RuntimeError("The solver fell back on the CPU.")
    contenders = {"ours": lambda: top_triplets(matrices, chosen.solver_rank), "svd": full_svd}
    seconds = in_turns(contenders, chosen.rounds, once=["svd"])
    largest = torch.stack(expected)[:, : chosen.solver_rank].cpu()
    # This only shows that both did the same job. The tests hold the solver to an SVD in fp64.
    torch.testing.assert_close(found.s[: len(few)], largest, rtol=5e-3, atol=0)
    return seconds["ours"] / len(matrices), seconds["svd"] / len(few)


def compared(check: str, ours: float, svd: float, target: str = "") -> Row:
    return Row(check, f"{ours * 1e3:,.1f} ms", f"`torch.linalg.svd`, {svd * 1e3:,.1f} ms", f"{svd / ours:.1f}×", target)


def main() -> None:
    chosen, device = sizes(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.linalg.svd(torch.randn(256, 128, device=device), full_matrices=False)  # loads the library
    for model in chosen.models.values():
        layer = []
        for kind in kinds(model):
            check = f"{model.name}: solving {kind.name}, {kind.shape[0]}×{kind.shape[1]}, each"
            with attempt(check):
                ours, svd = seconds_per_matrix(kind, chosen, device)
                report(compared(check, ours, svd))
                layer.append((kind.count * ours, kind.count * svd))
        if len(layer) == len(kinds(model)):
            ours, svd = map(sum, zip(*layer, strict=True))
            report(compared(f"{model.name}: solving a layer, summed from those", ours, svd, "20×"))


if __name__ == "__main__":
    main()
