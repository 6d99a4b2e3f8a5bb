"""Turn codes and scales into floats. In every format a byte holds one or two values, and a block shares a scale."""

import functools

import torch
from torch import Tensor

from pissa_serve.actors.formats.quantization import Format
from pissa_serve.actors.formats.quantized_entries import QuantizedEntry

PIECE_VALUES = 2**18
"""How many values are worked on at a time."""


def covering(span: range, size: int) -> range:
    """Of the units that hold `size` items each, those that hold any of these items."""
    return range(span.start // size, -(-span.stop // size))


def dequantize_into(
    result: Tensor, entry: QuantizedEntry, codes: Tensor, scales: Tensor, rows: range, columns: range
) -> None:
    """Fill `result` with these rows and columns of a stored matrix, from the bytes and the scales that cover them."""
    height, width = entry.block
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    scale_rows, scale_columns = _block_numbers(rows, height), _block_numbers(columns, width)
    skipped = columns.start % entry.values_per_byte
    step = max(1, PIECE_VALUES // len(columns))
    for piece, its_codes, its_rows in zip(result.split(step), codes.split(step), scale_rows.split(step), strict=True):
        values = _values(its_codes, entry.format)[:, skipped : skipped + len(columns)]
        first, last = int(its_rows[0]), int(its_rows[-1])
        by_column = scales[first : last + 1].float().gather(1, scale_columns.expand(last + 1 - first, -1))
        piece.copy_(values.mul_(by_column.index_select(0, its_rows - first)))


def _block_numbers(span: range, size: int) -> Tensor:
    """Each item's block, counted from that of the first."""
    return torch.arange(span.start, span.stop, device="cpu") // size - span.start // size


def _values(codes: Tensor, format: Format) -> Tensor:
    """Bytes [rows, n] as unscaled fp32 values, [rows, n] or [rows, 2n]."""
    return _table(format).index_select(0, codes.int().flatten()).view(torch.float32).view(len(codes), -1)


@functools.cache
def _table(format: Format) -> Tensor:
    """What each byte stands for. Two values are joined into one int64, since a flat table is much the faster."""
    byte = torch.arange(256, device="cpu")
    if format == "FP8":
        return byte.to(torch.uint8).view(torch.float8_e4m3fn).float()
    nibbles = torch.stack((byte % 16, byte // 16), 1)
    if format == "INT4":
        values = nibbles - 8
    else:  # a sign, two bits of exponent and one of mantissa
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")
        values = torch.cat((magnitudes, -magnitudes))[nibbles]
    return values.float().view(torch.int64).flatten()
