"""Lets megatron-core run where there is no GPU.

Megatron asks `torch.cuda` for the device, streams and random state even when its tensors are on the CPU, and uses two
collectives in forms that gloo refuses. Only rank processes without a GPU install this, before they import Megatron.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from pissa_serve.actors.kernels.cpu_products import frozen_linear, is_emulated

LARGE_WEIGHT = 2**18
"""Elements. Below this, preparing a oneDNN kernel for each new shape costs more than it saves."""


class _NoStream:
    """Stands in for a stream and for its events: on the CPU everything has already finished."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_stream(self, other: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def record_event(self) -> "_NoStream":
        return self


@functools.cache
def install() -> None:
    stream = _NoStream()
    replacements = {
        "current_device": lambda: torch.device("cpu"),
        "synchronize": lambda device=None: None,
        "Stream": _NoStream,
        "current_stream": lambda device=None: stream,
        "stream": lambda stream: contextlib.nullcontext(),
        "is_current_stream_capturing": lambda: False,
    }
    # torch's own lazily imported modules must see the real torch.cuda.
    import torch._dynamo

    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    _widen_gloo()

    # Megatron compiles small fusions, which on the CPU takes longer than they can ever save.
    with mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda later: later)):
        from megatron.core.tensor_parallel import layers, random
        from megatron.core.transformer.moe import moe_utils, router

    # Sequence parallelism forks the CUDA generator, for dropout, which a frozen base never applies.
    random.CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()
    if not hasattr(moe_utils, "te_general_gemm"):  # 0.16 leaves it undefined without Transformer Engine
        moe_utils.te_general_gemm = None
    processor = Path("/proc/cpuinfo")
    if torch.backends.mkldnn.is_available() and processor.exists() and "AuthenticAMD" in processor.read_text():
        _multiply_with_onednn(layers.LinearWithFrozenWeight)
    _avoid_emulated_products(layers.LinearWithFrozenWeight, router)


def _avoid_emulated_products(linear: Any, router: Any) -> None:
    apply, gate = linear.apply, router.router_gating_linear

    def applied(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, reduces: bool, *rest: Any) -> Any:
        if is_emulated(weight) and not reduces:
            return frozen_linear(rows, weight, bias)
        return apply(rows, weight, bias, reduces, *rest)

    def gated(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, router_dtype: torch.dtype) -> Any:
        if is_emulated(weight) and router_dtype == weight.dtype:
            return frozen_linear(rows, weight, bias)
        return gate(rows, weight, bias, router_dtype)

    linear.apply, router.router_gating_linear = staticmethod(applied), gated


def _multiply_with_onednn(linear: Any) -> None:
    """torch gives fp32 products to MKL, which on AMD's processors takes twice as long."""
    original = linear.forward

    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: Any) -> Any:
        if weight.dtype != torch.float32 or weight.numel() < LARGE_WEIGHT or not rows.numel():
            return original(ctx, rows, weight, bias, *rest)
        original(ctx, rows[:0], weight, None, *rest)  # keeps what the backward pass needs
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")

    linear.forward = staticmethod(forward)


def _widen_gloo() -> None:
    all_to_all_single, all_gather = dist.all_to_all_single, dist.all_gather

    def with_listed_splits(
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        **rest: Any,
    ) -> Any:
        return all_to_all_single(output, input, _listed(output_split_sizes), _listed(input_split_sizes), **rest)

    def with_uneven_sizes(pieces: list[torch.Tensor], own: torch.Tensor, group: Any = None, **rest: Any) -> Any:
        if all(piece.shape == own.shape for piece in pieces):
            return all_gather(pieces, own, group=group, **rest)
        pieces[dist.get_rank(group)].copy_(own)
        for index, piece in enumerate(pieces):
            dist.broadcast(piece, group=group, group_src=index)
        return None

    for name, replacement in (("all_to_all_single", with_listed_splits), ("all_gather", with_uneven_sizes)):
        setattr(dist, name, replacement)


def _listed(sizes: Any) -> list[int] | None:
    return None if sizes is None else [int(size) for size in sizes]
