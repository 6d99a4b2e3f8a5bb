"""Carry a matrix along each sequence's chunks: state ← transition · state + increment."""

from typing import Any

import torch
from torch import Tensor

from pissa_serve.actors.kernels.cpu import scan as scan_on_cpu
from pissa_serve.actors.kernels.row_groups import RowGroups


def states_before(transitions: Tensor, increments: Tensor, sequences: RowGroups) -> Tensor:
    """fp32 [chunks, heads, n, n] and [chunks, heads, n, m] give the state that each chunk finds.

    Each group of chunks is one sequence, and starts from zero. Chunks after the last group find zero too.
    """
    states: Tensor = _Scan.apply(transitions, increments, sequences)  # type: ignore[no-untyped-call]
    return states


def _scan(transitions: Tensor, increments: Tensor, sequences: RowGroups, backward: bool) -> Tensor:
    """`backward` starts at each sequence's end, and transposes the transitions."""
    if not increments.is_cuda:
        return scan_on_cpu.scan(transitions, increments, sequences, backward)
    from pissa_serve.actors.kernels.gpu import scan as scan_on_gpu

    return scan_on_gpu.scan(transitions.contiguous(), increments.contiguous(), sequences, backward)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transitions: Tensor, increments: Tensor, sequences: RowGroups) -> Tensor:
        states = _scan(transitions, increments, sequences, False)
        ctx.save_for_backward(transitions, states)
        ctx.sequences = sequences
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        transitions, states = ctx.saved_tensors
        d_states_after = _scan(transitions, gradients[0], ctx.sequences, True)
        return d_states_after @ states.mT, d_states_after, None
