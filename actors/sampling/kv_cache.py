"""Attention for sampling: a prompt's keys and values are computed once and kept for all its samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels.cpu_products import for_product
from pissa_serve.actors.models.batch import Attention


class KVCache:
    """The keys and values of one request's unfinished samples, which are all equally long."""

    def __init__(self, samples: int, capacity: int) -> None:
        self.samples, self.length, self._capacity = samples, 0, capacity
        self._layers: dict[int, Tensor] = {}

    def write(self, layer: int, start: int, key: Tensor, value: Tensor) -> Tensor:
        """Store [samples or 1, heads, tokens, size] from `start` on. Gives [2, samples, heads, all tokens, size]."""
        stop = start + key.shape[2]
        held = self._layers.get(layer)
        if held is None or held.shape[3] < stop:  # most samples stop early, so the cache grows by doubling
            grown = key.new_empty(2, self.samples, key.shape[1], min(max(2 * stop, 128), self._capacity), key.shape[3])
            if held is not None:
                grown[:, :, :, :start] = held[:, : self.samples, :, :start]
            held = self._layers[layer] = grown
        filled = held[:, : self.samples, :, :stop]
        filled[0, :, :, start:], filled[1, :, :, start:] = key, value
        return filled

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        self.samples -= 1
        for held in self._layers.values() if row < self.samples else ():
            held[:, row, :, : self.length] = held[:, self.samples, :, : self.length]


@dataclass(frozen=True)
class PrefillAttention:
    """Ordinary packed attention that also fills each prompt's cache."""

    packed: Attention
    prompts: Sequence[tuple[KVCache, int]]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        start = 0
        for cache, length in self.prompts:
            cache.write(layer, 0, *(t[None, start : start + length].transpose(1, 2) for t in (key, value)))
            start += length
        return self.packed(query, key, value, layer, window, scale)


@dataclass(frozen=True)
class DecodeAttention:
    """One new token for each sample of each cache, in that order; further rows are padding."""

    caches: Sequence[KVCache]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        # The query heads that share a key head are its sequence, so the cache is never repeated.
        grouped = query.unflatten(1, (key.shape[1], -1))
        output, start = torch.zeros_like(grouped), 0
        for cache in self.caches:
            rows = slice(start, start + cache.samples)
            keys, values = cache.write(layer, cache.length, key[rows, :, None], value[rows, :, None])
            if window is not None:
                keys, values = keys[:, :, -window:], values[:, :, -window:]
            q, k, v = map(for_product, (grouped[rows], keys, values))
            output[rows] = F.scaled_dot_product_attention(q, k, v, scale=scale)
            start = rows.stop
        return output.flatten(1, 2)
