"""Packed attention on a CPU: one call of torch's attention for each run of equally long sequences."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels.branches import Branches
from pissa_serve.actors.kernels.cpu.sinks import with_sink
from pissa_serve.actors.kernels.cpu_products import is_emulated
from pissa_serve.actors.kernels.row_groups import RowGroups

SHORT_SEQUENCE = 256
"""Up to this length, a CPU attends two to three times as fast in fp32 as in 16 bits."""
WINDOW_QUERIES = 256
"""Under a sliding window, with sinks or in a tree, so many queries attend at a time."""

Band = tuple[slice, slice | Tensor, Tensor]
"""A few queries, the keys that any of them sees, and what to add to their scores."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: RowGroups,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
    branches: Branches | None = None,
) -> Tensor:
    runs = list(_runs(sequences, branches))
    sizes = [count * length for count, length, _ in runs]
    outputs = []
    for (count, length, tree), *pieces in zip(runs, *(each.split(sizes) for each in (query, key, value)), strict=True):
        dtype = torch.float32 if is_emulated(query) or length <= SHORT_SEQUENCE else query.dtype
        q, k, v = (piece.to(dtype).unflatten(0, (count, length)).transpose(1, 2) for piece in pieces)
        if tree is None and sinks is None and (window is None or window >= length):
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        else:
            reach = min(window or length, length)
            bands = functools.partial(_tree_bands, tree) if tree else _bands
            attended = _InBands.apply(q, k, v, functools.partial(bands, window=reach), scale, sinks)  # type: ignore[no-untyped-call]
        outputs.append(attended.transpose(1, 2).flatten(0, 1).to(query.dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _runs(sequences: RowGroups, branches: Branches | None) -> Iterator[tuple[int, int, Branches | None]]:
    """How many equally long sequences follow, and their length. A tree comes alone, with its rows counted from 0."""
    start = 0
    for length, run in itertools.groupby(filter(None, sequences.sizes.tolist())):
        count = len(list(run))
        if branches is None or (branches.positions[start : start + count * length] == length - 1).sum() == count:
            yield count, length, None
        else:
            for first in range(start, start + count * length, length):
                rows = slice(first, first + length)
                yield 1, length, Branches(branches.ends[rows] - first, branches.positions[rows])
        start += count * length


def _tree_bands(tree: Branches, query: Tensor, window: int) -> Iterator[Band]:
    for start in range(0, len(tree.ends), WINDOW_QUERIES):
        stop = min(start + WINDOW_QUERIES, len(tree.ends))
        rows, places = torch.arange(start, stop)[:, None], tree.positions[start:stop, None]
        keys = ((tree.ends[:stop] > start) & (tree.positions[:stop] > places.min() - window)).nonzero()[:, 0]
        seen = (keys <= rows) & (rows < tree.ends[keys]) & (places - tree.positions[keys] < window)
        yield slice(start, stop), keys, torch.zeros(seen.shape, dtype=query.dtype).masked_fill_(~seen, -torch.inf)


def _bands(query: Tensor, window: int) -> Iterator[Band]:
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
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bands: Callable[[Tensor], Iterator[Band]],
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.bands, ctx.scale, ctx.sinks = bands, scale, sinks
        output = torch.empty_like(query)
        for own, seen, mask in bands(query):
            q, k, v = query[:, :, own], key[:, :, seen], value[:, :, seen]
            output[:, :, own] = _attend_band(q, k, v, mask, scale, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
        for own, seen, mask in ctx.bands(inputs[0]):
            spans = own, seen, seen
            q, k, v = (tensor[:, :, span].detach().requires_grad_() for tensor, span in zip(inputs, spans, strict=True))
            with torch.enable_grad():
                attended = _attend_band(q, k, v, mask, ctx.scale, ctx.sinks)
            pieces = torch.autograd.grad(attended, (q, k, v), gradients[0][:, :, own])
            for total, span, piece in zip(totals, spans, pieces, strict=True):
                total[:, :, span] += piece
        return *(total.to(inputs[0].dtype) for total in totals), None, None, None
