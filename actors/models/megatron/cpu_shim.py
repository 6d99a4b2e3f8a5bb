"""Lets megatron-core run where there is no GPU.

Megatron asks `torch.cuda` for the device and its random state even when its tensors are on the CPU. Only rank
processes without a GPU install this, before they import Megatron.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch

from pissa_serve.actors.kernels.cpu_products import frozen_linear, is_emulated

LARGE_WEIGHT = 2**18
"""Elements. Below this, preparing a oneDNN kernel for each new shape costs more than it saves."""


@functools.cache
def install() -> None:
    # torch's own lazily imported modules must see the real torch.cuda.
    import torch._dynamo

    torch.cuda.current_device = lambda: torch.device("cpu")  # type: ignore[assignment, return-value]

    # Megatron compiles small fusions, which on the CPU takes longer than they can ever save.
    real_compile = torch.compile
    torch.compile = lambda function=None, **_: function or (lambda later: later)  # type: ignore[assignment]
    try:
        from megatron.core.tensor_parallel import layers, random
    finally:
        torch.compile = real_compile

    # Sequence parallelism forks the CUDA generator, for dropout, which a frozen base never applies.
    random.CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()
    processor = Path("/proc/cpuinfo")
    if torch.backends.mkldnn.is_available() and processor.exists() and "AuthenticAMD" in processor.read_text():
        _multiply_with_onednn(layers.LinearWithFrozenWeight)
    _avoid_emulated_products(layers.LinearWithFrozenWeight)


def _avoid_emulated_products(linear: Any) -> None:
    apply = linear.apply

    def applied(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, reduces: bool, *rest: Any) -> Any:
        if is_emulated(weight) and not reduces:
            return frozen_linear(rows, weight, bias)
        return apply(rows, weight, bias, reduces, *rest)

    linear.apply = staticmethod(applied)


def _multiply_with_onednn(linear: Any) -> None:
    """torch gives fp32 products to MKL, which on AMD's processors takes twice as long."""
    original = linear.forward

    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: Any) -> Any:
        if weight.dtype != torch.float32 or weight.numel() < LARGE_WEIGHT or not rows.numel():
            return original(ctx, rows, weight, bias, *rest)
        original(ctx, rows[:0], weight, None, *rest)  # keeps what the backward pass needs
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")

    linear.forward = staticmethod(forward)
