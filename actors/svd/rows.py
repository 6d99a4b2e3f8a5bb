"""A rank's rows of a batch of matrices, and the products that the solver takes with them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pissa_serve.actors.svd.exchange import Exchange
from pissa_serve.actors.svd.sizing import CONVERTED_ELEMENTS

CACHED_BYTES = 3 << 18
"""A block of this size stays in a core's cache between two products."""
GRAM_PANELS = 8
SAFE_EXPONENT = 12


class Rows:
    """Reads shards [batch, m_local, n] in the working precision, divided by `unit`, and never writes to them.

    A product over all ranks arrives on the leader alone.
    """

    def __init__(
        self, shards: Tensor, heights: list[int], exchange: Exchange, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.heights, self.exchange, self.device, self.dtype = heights, exchange, device, dtype
        self.batch, self.height, self.width = shards.shape
        self._data = shards.to(device)
        self._whole = device.type != "cpu" or shards.numel() <= CONVERTED_ELEMENTS
        if self._whole and shards.itemsize < dtype.itemsize:
            self._data = self._data.to(dtype)
        self.unit = _unit(self._data, exchange)
        self._divisor = self.unit.to(device).view(-1, 1, 1) if (self.unit != 1).any() else None
        if self._whole:
            self._data, self._divisor = self._convert(self._data), None

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def blocks(self, height: int = 0) -> Iterator[Tensor]:
        """Yield consecutive blocks of rows; there is always at least one."""
        if self._whole:
            yield self._data
        else:
            for block in self._data.split(height or max(1, CONVERTED_ELEMENTS // self.width), dim=1):
                yield self._convert(block)

    def pack(self) -> None:
        """Lay a transposed matrix's rows out one after another, which pays if they are read often.

        16-bit rows stay so: converting a block in the cache costs no more than reading twice the bytes.
        """
        if self._whole or self._data.stride(2) == 1:
            return
        packed = self._data.new_empty(self._data.shape)
        # Along the source's own layout, in strips that stay in the cache.
        for target, source in zip(packed.split(64, 2), self._data.split(64, 2), strict=True):
            target.copy_(source)
        self._data = packed

    def times(self, v: Tensor) -> Tensor:
        """This rank's rows of W·v. The thin factor goes first, which is twice as fast for a transposed W."""
        return torch.cat([v.mT @ block.mT for block in self.blocks()], dim=2).mT

    def transposed_times(self, u: Tensor) -> Tensor:
        """Wᵀ·u over all ranks, for this rank's rows of u."""
        total, start = u.new_zeros(self.batch, u.shape[2], self.width), 0
        for block in self.blocks():
            total.baddbmm_(u[:, start : start + block.shape[1]].mT, block)
            start += block.shape[1]
        return self.exchange.sum(total).mT

    def times_gram(self, x: Tensor) -> Tensor:
        """x·WᵀW over all ranks for x [vectors, n] and a batch of one, reading W from memory once."""
        total, columns = torch.zeros_like(x), x.T.contiguous()
        height = max(16, CACHED_BYTES * torch.get_num_threads() // (self.width * self.dtype.itemsize))
        for block in self.blocks(height):
            total.addmm_((block[0] @ columns).T, block[0])
        return self.exchange.sum(total)

    def gram(self) -> Tensor:
        """WᵀW over all ranks. Only the lower panels are multiplied; the rest is their mirror image."""
        step = 16 * max(4, -(-self.width // (16 * GRAM_PANELS)))
        panels = [(start, start + step) for start in range(0, self.width, step)]
        gram = self.empty(self.batch, self.width, self.width).zero_()
        for block in self.blocks():
            for start, end in panels:
                gram[:, start:end, :end].baddbmm_(block[:, :, start:end].mT, block[:, :, :end])
        for start, end in panels:
            gram[:, :start, start:end] = gram[:, start:end, :start].mT
        return self.exchange.sum(gram)

    def squared_norm(self) -> Tensor:
        """The squared Frobenius norm over all ranks. Short sums in the working precision keep it accurate."""
        along = 2 if self._data.stride(2) == 1 else 1
        parts = [torch.linalg.vector_norm(block, dim=along).double().square().sum(1) for block in self.blocks()]
        return self.exchange.sum(torch.stack(parts).sum(0))

    def _convert(self, block: Tensor) -> Tensor:
        return (block if self._divisor is None else block / self._divisor).to(self.dtype)


def _unit(shards: Tensor, exchange: Exchange) -> Tensor:
    """A power of two per matrix, in fp64, that keeps fourth powers within fp32's range. It is 1 for usual weights."""
    peak = torch.zeros(len(shards), dtype=torch.float64)
    if shards.numel():
        peak = torch.maximum(shards.amax((1, 2)), -shards.amin((1, 2))).to(peak)
    exponent = torch.frexp(exchange.gather(peak).amax(0)).exponent
    return torch.exp2(torch.where(exponent.abs() > SAFE_EXPONENT, exponent - 1, 0).double())
