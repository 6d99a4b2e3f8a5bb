"""The key-value cache: one allocation in blocks, and the two kinds of attention that use it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.kernels.attention import attend_paged
from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, Pages
from pissa_serve.actors.models.batch import Attention
from pissa_serve.actors.models.megatron.stage import Stage


def _shape(stage: Stage, slots: int) -> torch.Size:
    """[this rank's layers, keys and values, slots, this rank's heads, head size]"""
    config, layout = stage.architecture.config, stage.groups.place.layout
    return torch.Size((config.num_hidden_layers // layout.pp, 2, slots, config.kv_heads // layout.tp, config.head_size))


class Arena:
    """A GPU takes all its blocks at the first use, and they never move. A CPU takes them only as needed."""

    def __init__(self, stage: Stage, blocks: int) -> None:
        self._stage, self._most = stage, blocks
        self._first_layer = stage.groups.place.layers(stage.architecture.num_layers).start
        self._fixed = stage.groups.device.type == "cuda"
        self._cache = self._allocate(0)

    @property
    def blocks(self) -> int:
        return self._cache.shape[2] // BLOCK_TOKENS

    def hold(self, blocks: int) -> None:
        """Make sure that the first so many blocks exist."""
        if blocks > self.blocks:
            grown = self._allocate(self._most if self._fixed else min(self._most, 2 * blocks))
            grown[:, :, : self._cache.shape[2]] = self._cache
            self._cache = grown

    def idle(self) -> None:
        if not self._fixed:
            self._cache = self._allocate(0)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store each row in its slot, and give all the layer's keys and values."""
        keys, values = self._cache[layer - self._first_layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def _allocate(self, blocks: int) -> Tensor:
        stage = self._stage
        return torch.empty(_shape(stage, blocks * BLOCK_TOKENS), dtype=stage.dtype, device=stage.groups.device)


@dataclass(frozen=True)
class PrefillAttention:
    """Ordinary packed attention that also fills the cache."""

    arena: Arena
    slots: Tensor
    packed: Attention

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        self.arena.write(layer, self.slots, key, value)
        return self.packed(query, key, value, layer, window, scale)


@dataclass(frozen=True)
class DecodeAttention:
    """One new token for each row."""

    arena: Arena
    slots: Tensor
    pages: Pages

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        return attend_paged(query, *self.arena.write(layer, self.slots, key, value), self.pages, window, scale)
