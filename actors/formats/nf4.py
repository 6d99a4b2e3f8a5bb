"""NF4 with bitsandbytes' numbers, bit for bit.

A matrix [out, in] is flattened and cut into blocks of 64 values. A block keeps its largest magnitude as an fp32 scale,
and for each value the number of the nearest of 16 levels. Two such codes make a byte, the first in its upper half.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from pissa_serve.actors.formats.nf4_layout import BLOCK, LEVELS

CACHED_VALUES = 2**16
"""A CPU works on so many values at a time, which stay in its cache."""
_CELLS = 64
_TINY = 1e-38


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """The packed codes and the scales of finite values that begin at the start of a block."""
    parts = [(codes.to(torch.uint8), scales) for codes, scales in map(_encode, _pieces(values))]
    codes, scales = map(torch.cat, zip(*parts, strict=True))
    pairs = codes.view(-1, 2)[: -(-values.numel() // 2)]
    return pairs[:, 0] * 16 + pairs[:, 1], scales


def dequantize(packed: Tensor, scales: Tensor, rows: int, columns: int) -> Tensor:
    codes = torch.stack((packed // 16, packed % 16), 1).flatten().int()
    return _decode(pad(codes, (0, -len(codes) % BLOCK)), scales)[: rows * columns].view(rows, columns)


def rounded(values: Tensor) -> Tensor:
    """What quantizing leaves of the values, in fp32."""
    return torch.cat([_decode(*_encode(piece)) for piece in _pieces(values)])[: values.numel()].view(values.shape)


def _pieces(values: Tensor) -> tuple[Tensor, ...]:
    return values.flatten().split(CACHED_VALUES) if values.is_cpu else (values.flatten(),)


def _encode(flat: Tensor) -> tuple[Tensor, Tensor]:
    """Codes for whole blocks, the last one filled up with zeros, and the blocks' scales."""
    missing = -len(flat) % BLOCK
    blocks = pad(flat.float(), (0, missing)).view(-1, BLOCK)
    scales = blocks.abs().amax(1)
    scaled = blocks * scales.clamp_min(_TINY).reciprocal()[:, None]
    if missing:  # bitsandbytes divides a short last block, where it multiplies the others
        scaled[-1] = blocks[-1] / scales[-1].clamp_min_(_TINY)
    # One comparison with the nearest edge between two levels is several times faster than a search among all.
    _, edges, nearest_edges = _tables(flat.device)
    nearest = nearest_edges.index_select(0, (scaled.flatten() + 1).mul_(_CELLS).int())
    return nearest + (scaled.flatten() > edges.index_select(0, nearest)), scales


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    levels, _, _ = _tables(codes.device)
    return levels.index_select(0, codes).view(-1, BLOCK).mul_(scales[:, None]).flatten()


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, the edges halfway between them, and for each small cell from −1 to 1 its nearest edge."""
    levels = torch.tensor(LEVELS, dtype=torch.float32, device="cpu")
    edges = (levels[:-1] + levels[1:]) / 2
    cells = torch.arange(2 * _CELLS + 1, device="cpu") / _CELLS - 1
    nearest = (cells[:, None] - edges).abs().argmin(1).int()
    return levels.to(device), edges.to(device), nearest.to(device)
