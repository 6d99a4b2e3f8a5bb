"""Attention over the cache on a CPU: gather the keys, and call torch's attention once.

Samples of one prompt attend together in bundles, so that a long prompt is gathered once a bundle and not once a sample.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels.cpu.sinks import with_sink
from pissa_serve.actors.kernels.cpu_products import for_product
from pissa_serve.actors.kernels.pages import Pages, blocks_for, slots_of

MAX_BUNDLE_ROWS = 64
MAX_GATHERED_KEYS = 2**17
"""A step with more keys than this, padding included, takes several calls."""
_EVERYONE, _NOBODY = -1, -2


@dataclass(frozen=True)
class _Bundle:
    """Some samples of one prompt, with the prompt's keys followed by each sample's own."""

    rows: list[int]
    slots: list[int]
    readers: list[int]
    """For each key, the row that sees it, or _EVERYONE."""
    positions: list[int]


@dataclass(frozen=True)
class _Call:
    """Bundles padded to one size."""

    rows: Tensor
    """[bundles × height]"""
    slots: Tensor
    """[bundles × length]"""
    mask: Tensor
    """[bundles, 1, height, length]"""


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Pages,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    if window not in pages.plans:
        pages.plans[window] = _plan(pages, window)
    calls, places = pages.plans[window]
    kv_heads, size = keys.shape[1:]
    sharing, outputs = query.shape[1] // kv_heads, []
    for call in calls:
        bundles, _, height, length = call.mask.shape
        k, v = (t.index_select(0, call.slots).view(bundles, length, -1, size).transpose(1, 2) for t in (keys, values))
        # The query heads that share a key head count as further queries, so that the keys are never repeated.
        q = query.index_select(0, call.rows).view(bundles, height, kv_heads, -1).transpose(1, 2)
        q = q.reshape(bundles, kv_heads, height * sharing, size)
        mask = call.mask.repeat_interleave(sharing, 2) if height > 1 else call.mask
        q, k, v = for_product(q), for_product(k), for_product(v)
        if sinks is not None:
            scores = torch.zeros(mask.shape, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
            k, v, mask = with_sink(k, v, scores, sinks.view(1, kv_heads, sharing).repeat(1, 1, height))
        attended = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        outputs.append(attended.unflatten(2, (height, sharing)).transpose(1, 2).reshape(bundles * height, -1, size))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, places).to(query.dtype)


def _plan(pages: Pages, window: int | None) -> tuple[list[_Call], Tensor]:
    """The calls, and each row's place among their outputs."""
    batches: list[list[_Bundle]] = []
    for bundle in sorted(_bundles(pages, window), key=lambda bundle: -len(bundle.slots)):
        if not batches or (len(batches[-1]) + 1) * len(batches[-1][0].slots) > MAX_GATHERED_KEYS:
            batches.append([])
        batches[-1].append(bundle)
    calls = [_padded(batch, pages, window) for batch in batches]
    places = {row: place for place, row in enumerate(row for call in calls for row in call.rows.tolist())}
    return calls, torch.tensor([places[row] for row in range(len(pages.spans))])


def _bundles(pages: Pages, window: int | None) -> Iterator[_Bundle]:
    blocks, spans = pages.blocks.tolist(), pages.spans.tolist()

    def slots(start: int, tokens: int) -> list[int]:
        return slots_of(blocks[start : start + blocks_for(tokens)], tokens)

    for (prompt_start, prompt), siblings in itertools.groupby(range(len(spans)), lambda row: spans[row][:2]):
        rows = list(siblings)
        lengths = [spans[row][3] for row in rows]
        reach = window or prompt + max(lengths)
        shared = range(min(prompt, max(0, prompt + min(lengths) - reach)), prompt)
        shared_slots = slots(prompt_start, prompt)[shared.start :]
        # With this many rows, their own keys are at most as many as the prompt's.
        height = max(1, min(MAX_BUNDLE_ROWS, len(shared) // max(lengths)))
        for first in range(0, len(rows), height):
            bundle = _Bundle(rows[first : first + height], list(shared_slots), [_EVERYONE] * len(shared), list(shared))
            for row in bundle.rows:
                start, length = spans[row][2:]
                skipped = max(0, length - reach)
                bundle.slots.extend(slots(start, length)[skipped:])
                bundle.readers.extend([row] * (length - skipped))
                bundle.positions.extend(range(prompt + skipped, prompt + length))
            yield bundle


def _padded(bundles: Sequence[_Bundle], pages: Pages, window: int | None) -> _Call:
    """Padding repeats the bundle's own last row and key: any other slot might hold a NaN."""
    height, length = max(len(bundle.rows) for bundle in bundles), max(len(bundle.slots) for bundle in bundles)
    rows = torch.tensor([b.rows + b.rows[-1:] * (height - len(b.rows)) for b in bundles])
    slots = torch.tensor([b.slots + b.slots[-1:] * (length - len(b.slots)) for b in bundles])
    readers = torch.tensor([b.readers + [_NOBODY] * (length - len(b.slots)) for b in bundles])[:, None]
    mask = (readers == _EVERYONE) | (readers == rows[:, :, None])
    if window is not None:
        positions = torch.tensor([b.positions + [0] * (length - len(b.slots)) for b in bundles])[:, None]
        totals = pages.spans[:, 1] + pages.spans[:, 3]
        mask &= positions >= totals[rows][:, :, None] - window
    return _Call(rows.flatten(), slots.flatten(), mask[:, None])
