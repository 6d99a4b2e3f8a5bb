"""Join a quantized checkpoint's codes and scales into the float tensors that they stand for. No torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pissa_serve.actors.formats.quantization import Format, Scheme
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, FP8_CODES, TensorEntry
from pissa_serve.clients.errors import ModelError

EXPONENT_CODES = ("U8", "F8_E8M0")
"""A scale of one of these dtypes is 2^(byte − 127)."""
_FLOATS = tuple(FLOAT_CODES.values())
_PARTS = {
    "FP8": ("_scale_inv",),
    "MXFP4": ("_blocks", "_scales"),
    "INT4": (".weight_packed", ".weight_scale", ".weight_shape", ".weight_zero_point", ".weight_g_idx"),
}


@dataclass(frozen=True, slots=True)
class QuantizedEntry(TensorEntry):
    """A float tensor that is stored as codes and scales. `file` and `offset` are those of the codes.

    Its dtype is the one in which transformers multiplies them, so a cast to any other gives transformers' numbers.
    """

    format: Format
    block: tuple[int, int]
    """The rows and columns of a stored matrix that share a scale. Blocks at the edges may be smaller."""
    codes: str
    scales: str
    parts: dict[str, TensorEntry]
    """Every stored tensor that it replaces, by name."""

    @property
    def transposed(self) -> bool:
        """Whether the stored matrices are the transposes of the tensor's."""
        return self.format == "MXFP4"

    @property
    def values_per_byte(self) -> int:
        return 1 if self.format == "FP8" else 2


def stored_tensors(tensors: Mapping[str, TensorEntry]) -> dict[str, TensorEntry]:
    """The tensors as the files name and hold them."""
    stored: dict[str, TensorEntry] = {}
    for name, entry in tensors.items():
        stored |= entry.parts if isinstance(entry, QuantizedEntry) else {name: entry}
    return stored


def float_tensors(stored: Mapping[str, TensorEntry], scheme: Scheme, model: str) -> dict[str, TensorEntry]:
    """The tensors with the names and shapes that the unquantized checkpoint would have."""
    checkpoint = _Checkpoint(stored, scheme, model)
    find = {"FP8": checkpoint.fp8, "MXFP4": checkpoint.mxfp4, "INT4": checkpoint.int4}[scheme.format]
    joined = dict(find())
    used = stored_tensors(joined)
    rest = {name: entry for name, entry in stored.items() if name not in used}
    for name, entry in rest.items():
        if entry.dtype in FP8_CODES or (name.endswith(".weight") and entry.dtype not in _FLOATS):
            raise ModelError(f"{name} in {model} is stored as {entry.dtype}, which is no {scheme.format} weight.")
    for name in rest:
        if name in joined:
            raise checkpoint.damaged(f"it holds {name} both quantized and not")
        if name.endswith(_PARTS[scheme.format]):
            raise checkpoint.damaged(f"it has {name}, but not the {scheme.format} weights that go with it")
    return rest | joined


@dataclass(frozen=True)
class _Checkpoint:
    stored: Mapping[str, TensorEntry]
    scheme: Scheme
    model: str

    def fp8(self) -> Iterator[tuple[str, QuantizedEntry]]:
        """`weight` [..., rows, columns], and `weight_scale_inv` with a number for each block."""
        for name in (name for name, entry in self.stored.items() if entry.dtype == "F8_E4M3"):
            shape = self._shape_of_codes(name, "F8_E4M3", 2)
            module = name.removesuffix(".weight")
            scales = f"{name}_scale_inv"
            if scales not in self.stored and f"{module}.scale" in self.stored:
                scales = f"{module}.scale"
            block = self._block(name, shape, scales, (*_FLOATS, *EXPONENT_CODES))
            unused = (f"{module}.activation_scale", f"{name}_activation_scale")
            yield name, self._entry("F32", shape, block, name, scales, *unused)

    def mxfp4(self) -> Iterator[tuple[str, QuantizedEntry]]:
        """`_blocks` [experts, out, in/32, 16] and `_scales` [experts, out, in/32], for a tensor [experts, in, out]."""
        for codes in (name for name in self.stored if name.endswith("_blocks")):
            name = codes.removesuffix("_blocks")
            *stack, rows, groups, width = self._shape_of_codes(codes, "U8", 4)
            if width != 16:
                raise self.damaged(f"{codes} has blocks of {width} bytes, not 16")
            scales = f"{name}_scales"
            block = self._block(codes, (*stack, rows, 32 * groups), scales, EXPONENT_CODES)
            yield name, self._entry("BF16", (*stack, 32 * groups, rows), block, codes, scales)

    def int4(self) -> Iterator[tuple[str, QuantizedEntry]]:
        """`weight_packed` [out, in/8] and `weight_scale` [out, groups]."""
        for codes in (name for name in self.stored if name.endswith(".weight_packed")):
            name = codes.removesuffix("_packed")
            for part in (f"{name}_zero_point", f"{name}_g_idx"):
                if part in self.stored:
                    raise ModelError(f"{self.model} has {part}. INT4 with zero points or g_idx cannot be read.")
            *stack, rows, words = self._shape_of_codes(codes, "I32", 2)
            shape, scales = (*stack, rows, 8 * words), f"{name}_scale"
            block = self._block(codes, shape, scales, _FLOATS)
            yield name, self._entry(self.stored[scales].dtype, shape, block, codes, scales, f"{name}_shape")

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.model} is damaged: {reason}.")

    def _shape_of_codes(self, name: str, dtype: str, dimensions: int) -> tuple[int, ...]:
        entry = self.stored[name]
        if entry.dtype != dtype or len(entry.shape) < dimensions or not entry.nbytes:
            raise self.damaged(f"{name} is {entry.dtype} {list(entry.shape)}, which is no {self.scheme.format} matrix")
        return entry.shape

    def _block(self, codes: str, shape: tuple[int, ...], scales: str, dtypes: tuple[str, ...]) -> tuple[int, int]:
        """The one of the scheme's blocks for which these scales have the right shape."""
        if scales not in self.stored and (other := scales.removesuffix("_inv")) in self.stored:
            raise ModelError(f"{self.model} has {other}. Only FP8 whose scales are called weight_scale_inv is read.")
        if scales not in self.stored:
            raise self.damaged(f"{codes} is quantized, but its scales, {scales}, are missing")
        found = self.stored[scales]
        if found.dtype not in dtypes:
            raise self.damaged(f"{scales} is stored as {found.dtype}, and should be {' or '.join(dtypes)}")
        *stack, rows, columns = shape
        blocks = [(height or rows, width or columns) for height, width in self.scheme.blocks]
        # Of two sizes that make equally many groups, only the one that divides a row can have been used.
        for height, width in sorted(blocks, key=lambda block: columns % block[1]):
            grid = (*stack, -(-rows // height), -(-columns // width))
            if found.shape == grid or (grid == (1, 1) and found.shape in ((), (1,))):
                return height, width
        raise self.damaged(
            f"{scales} has the shape {list(found.shape)}, but config.json's blocks of {height}×{width} "
            f"imply {list(grid)}"
        )

    def _entry(
        self, dtype: str, shape: tuple[int, ...], block: tuple[int, int], codes: str, scales: str, *others: str
    ) -> QuantizedEntry:
        parts = {name: self.stored[name] for name in (codes, scales, *others) if name in self.stored}
        file, offset = parts[codes].file, parts[codes].offset
        return QuantizedEntry(dtype, shape, file, offset, self.scheme.format, block, codes, scales, parts)
