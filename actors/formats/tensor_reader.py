"""Parts of stored tensors, as torch tensors."""

import itertools
import math

import torch
from torch import Tensor

from pissa_serve.actors.formats.byte_reader import ByteReader
from pissa_serve.actors.formats.dequantize import covering, dequantize_into
from pissa_serve.actors.formats.quantized_entries import EXPONENT_CODES, QuantizedEntry
from pissa_serve.actors.storage.store import CHUNK_BYTES
from pissa_serve.clients.errors import InvalidRequestError, ModelError

TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F64": torch.float64,
    "U64": torch.uint64,
    "I64": torch.int64,
    "C64": torch.complex64,
}


class TensorReader(ByteReader):
    """For a model: `TensorReader(source.files, source.tensors)`. Nothing is mapped, so memory does not creep up."""

    _held: tuple[object, Tensor, Tensor] | None = None
    """The rows of a transposed quantized matrix that were read last: which, their codes and their scales."""

    def read(self, name: str, region: tuple[int | slice, ...] = ()) -> Tensor:
        """`tensor[region]` in its entry's dtype: contiguous, on the CPU and owning its memory."""
        entry = self.entries[name]
        if len(region) > len(entry.shape):
            raise IndexError(f"{name} has {len(entry.shape)} dimensions, and {region} has more.")
        indices = (*region, *[slice(None)] * (len(entry.shape) - len(region)))
        picks = [range(size)[index] for size, index in zip(entry.shape, indices, strict=True)]
        spans = [range(pick, pick + 1) if isinstance(pick, int) else pick for pick in picks]
        if any(span.step != 1 for span in spans):
            raise IndexError(f"Slices of {name} cannot have a step.")
        result = torch.empty([len(span) for span in spans], dtype=TORCH_DTYPES[entry.dtype], device="cpu")
        if result.numel() and isinstance(entry, QuantizedEntry):
            matrices = result.view(-1, *result.shape[-2:])
            for matrix, index in zip(matrices, itertools.product(*spans[:-2]), strict=True):
                self._dequantize(entry, matrix, index, *spans[-2:])
        elif result.numel():
            self._fill(name, result, entry.shape, spans, 0)
        return result.view([len(pick) for pick in picks if isinstance(pick, range)])

    def _dequantize(
        self, entry: QuantizedEntry, result: Tensor, index: tuple[int, ...], rows: range, columns: range
    ) -> None:
        """Fill `result` with a part of the matrix at `index`."""
        if entry.transposed:
            # A reader that goes down the tensor's rows needs a little of the same stored rows each time.
            result, rows, columns = result.T, columns, rows
            if self._held is None or self._held[0] != (entry.codes, index, rows):
                self._held = (entry.codes, index, rows), *self._parts(entry, index, rows, range(entry.shape[-2]))
            _, codes, scales = self._held
            in_codes, in_scales = covering(columns, entry.values_per_byte), covering(columns, entry.block[1])
            codes, scales = codes[:, in_codes.start : in_codes.stop], scales[:, in_scales.start : in_scales.stop]
        else:
            codes, scales = self._parts(entry, index, rows, columns)
        dequantize_into(result, entry, codes, scales, rows, columns)

    def _parts(
        self, entry: QuantizedEntry, index: tuple[int, ...], rows: range, columns: range
    ) -> tuple[Tensor, Tensor]:
        """The bytes of codes and the scales that cover these rows and columns of a stored matrix."""
        all_rows, all_columns = entry.shape[:-3:-1] if entry.transposed else entry.shape[-2:]

        def read(name: str, dtype: torch.dtype, height: int, width: int) -> Tensor:
            """From a stored tensor that has one element for each `height`×`width` values."""
            shape = (*entry.shape[:-2], -(-all_rows // height), -(-all_columns // width))
            spans = [*(range(i, i + 1) for i in index), covering(rows, height), covering(columns, width)]
            part = torch.empty([len(span) for span in spans], dtype=dtype, device="cpu")
            self._fill(name, part, shape, spans, 0)
            return part.view(part.shape[-2:])

        code = entry.parts[entry.scales].dtype
        scale_dtype = torch.uint8 if code in EXPONENT_CODES else TORCH_DTYPES[code]
        return read(entry.codes, torch.uint8, 1, entry.values_per_byte), read(entry.scales, scale_dtype, *entry.block)

    def _fill(self, name: str, result: Tensor, shape: tuple[int, ...], spans: list[range], start: int) -> None:
        """Read `spans` of the block of this shape that begins at byte `start` of the tensor."""
        row_bytes = math.prod(shape[1:]) * result.element_size()
        start += spans[0].start * row_bytes if spans else 0
        if result.shape[1:] == shape[1:]:
            self.read_into(name, start, tensor_bytes(result))
        elif row_bytes > CHUNK_BYTES or len(shape) > 2:
            for row in range(len(result)):
                self._fill(name, result[row], shape[1:], spans[1:], start + row * row_bytes)
        else:  # some columns: a request per row would be far slower than passing whole rows through a buffer
            rows = result.new_empty(min(len(result), CHUNK_BYTES // row_bytes), shape[1])
            for part in result.split(len(rows)):
                self.read_into(name, start, tensor_bytes(rows[: len(part)]))
                part.copy_(rows[: len(part), spans[1].start : spans[1].stop])
                start += len(part) * row_bytes


def tensor_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a tensor. Those of a contiguous one on the CPU are shared, not copied."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy().data


def is_finite(tensor: Tensor) -> bool:
    """Unlike `isfinite().all()`, this makes one pass and no mask."""
    return not (tensor.is_floating_point() and tensor.numel()) or all(map(math.isfinite, tensor.aminmax()))


def not_finite(name: str) -> ModelError:
    return ModelError(f"The tensor {name} holds NaN or infinite values.")


def cast_checked(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round values that were finite at their source, and refuse them if they no longer are."""
    if not is_finite(cast := tensor.to(dtype)):
        raise InvalidRequestError(f"{name} overflows {str(dtype).removeprefix('torch.')}. Choose a wider dtype.")
    return cast
