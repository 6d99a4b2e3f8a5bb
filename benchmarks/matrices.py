"""The weights that the solver is measured on, each turned so that it is at least as tall as it is wide."""

from collections.abc import Iterable

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PER_8B_LAYER = {(4096, 4096): 2, (4096, 1024): 2, (12288, 4096): 3}


def smollm2(layers: Iterable[int] = range(30)) -> list[Tensor]:
    """All seven projections of the given layers, in bf16 as stored."""
    prefixes = tuple(f"model.layers.{layer}." for layer in layers)
    with _open(SMOLLM2) as file:
        names = [name for name in sorted(file.keys()) if name.startswith(prefixes) and "_proj" in name]
        return [_tall(file.get_tensor(name)) for name in names]


def granite_experts(layers: Iterable[int] = range(0, 24, 3), experts: Iterable[int] = range(0, 32, 4)) -> list[Tensor]:
    """The gate, up and down projections of the given experts of each given layer."""
    matrices, chosen = [], list(experts)
    with _open(GRANITE) as file:
        for layer in layers:
            fused = file.get_slice(f"model.layers.{layer}.block_sparse_moe.input_linear.weight")
            down = file.get_slice(f"model.layers.{layer}.block_sparse_moe.output_linear.weight")
            matrices += [_tall(matrix) for expert in chosen for matrix in (*fused[expert].chunk(2), down[expert])]
    return matrices


def granite_stack(layer: int) -> Tensor:
    """All of a layer's gate and up projections, one below the other, as shared-outer experts are decomposed."""
    with _open(GRANITE) as file:
        return file.get_tensor(f"model.layers.{layer}.block_sparse_moe.input_linear.weight").flatten(0, 1).clone()


def synthetic(m: int, n: int, rank: int | None = None) -> Tensor:
    """An m×n fp32 matrix with σₖ = (k+3)^-0.25, which decays as slowly as a trained weight's spectrum.

    Its orthogonal factors are rounds of random signs and Hartley transforms, far cheaper than a QR of that size.
    With `rank`, the result is that matrix's best fit of this rank.
    """
    generator = torch.Generator().manual_seed(0)
    values = (torch.arange(n) + 4.0) ** -0.25
    values[rank or n :] = 0
    matrix = torch.diag(values)
    for length in (n, m):
        matrix = torch.nn.functional.pad(matrix, (0, length - n))
        signs = torch.randint(2, (2, length), generator=generator) * 2 - 1
        for strip in matrix.split(64):
            for sign in signs:
                spectrum = torch.fft.fft(strip * sign, norm="ortho")
                torch.sub(spectrum.real, spectrum.imag, out=strip)
        matrix = matrix.T.contiguous()
    return matrix


def best_fit(weight: Tensor, rank: int) -> Tensor:
    """The truncated SVD in fp64. The Gram matrix is as good as an SVD at that precision, and much quicker."""
    weight = weight.double()
    v = torch.linalg.eigh(weight.T @ weight).eigenvectors[:, -rank:]
    return weight @ v @ v.T


def distance(factors: tuple[Tensor, Tensor], best: Tensor) -> float:
    """How far the factors' product is from the best fit, relative to that fit's norm."""
    return float(torch.addmm(best, factors[0].double(), factors[1].double(), alpha=-1).norm() / best.norm())


def _open(model: str) -> safe_open:
    return safe_open(hf_hub_download(model, "model.safetensors"), "pt")


def _tall(matrix: Tensor) -> Tensor:
    # A copy, so that no contender pays for reading the file.
    return matrix.clone() if matrix.shape[0] >= matrix.shape[1] else matrix.clone().T
