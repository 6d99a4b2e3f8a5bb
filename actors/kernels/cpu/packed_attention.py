"""Packed attention on a CPU: one call of torch's attention for each run of equally long sequences."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels.cpu.sinks import with_sink
from pissa_serve.actors.kernels.cpu_products import is_emulated
from pissa_serve.actors.kernels.row_groups import RowGroups

SHORT_SEQUENCE = 256
"""Up to this length, a CPU attends two to three times as fast in fp32 as in 16 bits."""
WINDOW_QUERIES = 256
"""Under a sliding window or with sinks, so many queries attend at a time."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: RowGroups,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    shapes = [(len(list(run)), length) for length, run in itertools.groupby(sequences.sizes.tolist()) if length]
    sizes = [count * length for count, length in shapes]
    outputs = []
    for (count, length), *pieces in zip(shapes, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        dtype = torch.float32 if is_emulated(query) or length <= SHORT_SEQUENCE else query.dtype
        q, k, v = (piece.to(dtype).unflatten(0, (count, length)).transpose(1, 2) for piece in pieces)
        if sinks is None and (window is None or window >= length):
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        else:
            reach = min(window or length, length)
            attended = _InBands.apply(q, k, v, reach, scale, sinks)  # type: ignore[no-untyped-call]
        outputs.append(attended.transpose(1, 2).flatten(0, 1).to(query.dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _bands(query: Tensor, window: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """A few queries at a time, the keys that any of them sees, and what to add to their scores."""
    length = query.shape[2]
    height = min(WINDOW_QUERIES, length)
    seen = torch.ones(height, height + window - 1, dtype=torch.bool).triu_().tril_(window - 1)
    band = torch.zeros(seen.shape, dtype=query.dtype).masked_fill_(~seen, -torch.inf)
    for start in range(0, length, height):
        stop, earlier = min(start + height, length), min(start, window - 1)
        mask = band[: stop - start, window - 1 - earlier : window - 1 + stop - start]
        yield slice(start, stop), slice(start - earlier, stop), mask


def _attend_band(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    if sinks is not None:
        key, value, mask = with_sink(key, value, mask, sinks[None, :, None])
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


class _InBands(torch.autograd.Function):
    """Attends band by band, and again in the backward pass, so that memory grows only with the sequence's length.

    Tensors are [sequences, heads, tokens, head size].
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float, sinks: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.window, ctx.scale, ctx.sinks = window, scale, sinks
        output = torch.empty_like(query)
        for own, seen, mask in _bands(query, window):
            q, k, v = query[:, :, own], key[:, :, seen], value[:, :, seen]
            output[:, :, own] = _attend_band(q, k, v, mask, scale, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
        for own, seen, mask in _bands(inputs[0], ctx.window):
            spans = own, seen, seen
            q, k, v = (tensor[:, :, span].detach().requires_grad_() for tensor, span in zip(inputs, spans, strict=True))
            with torch.enable_grad():
                attended = _attend_band(q, k, v, mask, ctx.scale, ctx.sinks)
            pieces = torch.autograd.grad(attended, (q, k, v), gradients[0][:, :, own])
            for total, span, piece in zip(totals, spans, pieces, strict=True):
                total[:, :, span] += piece
        return *(total.to(inputs[0].dtype) for total in totals), None, None, None
