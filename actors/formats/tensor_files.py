"""The safetensors container.

The safetensors library maps whole local files and writes from memory. Ranks need ranged reads from any store and
streamed writes, for which the header is all there is to know.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.storage.store import Bytes, ObjectStore
from pissa_serve.clients.errors import ArtifactError, PissaError
from pissa_serve.clients.schemas.base import DType

MAX_HEADER_BYTES = 100_000_000
"""The safetensors library's own limit."""
MAX_DIMENSIONS = 32
FLOAT_CODES: dict[DType, str] = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
FP8_CODES = ("F8_E4M3", "F8_E8M0")
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", *FP8_CODES), 1),
    **dict.fromkeys(("F16", "BF16", "U16", "I16"), 2),
    **dict.fromkeys(("F32", "U32", "I32"), 4),
    **dict.fromkeys(("F64", "U64", "I64", "C64"), 8),
}


@dataclass(frozen=True, slots=True)
class TensorSpec:
    dtype: str
    """As safetensors spells it: F32, BF16, I64."""
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class TensorEntry(TensorSpec):
    file: str
    offset: int
    """From the start of the file."""


def parse_header(
    read_start: Callable[[int], bytes], file: str, size: int, url: str, error: type[PissaError], *, fp8: bool = False
) -> dict[str, TensorEntry]:
    """The tensors of a file of `size` bytes, which they must fill exactly. `read_start(n)` gives its first n bytes.

    Floats of fewer than 16 bits are refused, but for `FP8_CODES` where `fp8` says that they have scales.
    """
    start = read_start(min(size, 2**16))
    if start.startswith(b"version https://git-lfs"):
        raise error(f"{url} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise error(f"{url} is not a safetensors file.")
    if (data_start := 8 + length) > size:
        raise error(f"{url} is cut off: it has {size:,} bytes, too few for its header.")
    start = start if data_start <= len(start) else read_start(data_start)
    header = parse_object(start[8:data_start], f"The header of {url}", error)
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        dtype = str(fields.get("dtype")) if isinstance(fields, dict) else ""
        if dtype.startswith(("F4", "F6_", "F8_")) and not (fp8 and dtype in FP8_CODES):
            raise error(f"{name} in {url} is quantized ({dtype}). Use the unquantized model.")
        if (entry := _entry(fields, file, data_start)) is None:
            raise error(f"{url} is damaged: its header's entry for {name[:200]} is not valid.")
        entries[name] = entry
    end = data_start
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if entry.offset != end:
            raise error(f"{url} is damaged: {name} does not start where the tensor before it ends.")
        end += entry.nbytes
    if end != size:
        raise error(
            f"{url} is {'cut off' if size < end else 'damaged'}: it has {size:,} bytes and should have {end:,}."
        )
    return entries


def _entry(fields: Any, file: str, data_start: int) -> TensorEntry | None:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
            dtype in ITEM_BYTES
            and len(shape) <= MAX_DIMENSIONS
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end))
        ):
            entry = TensorEntry(dtype, tuple(shape), file, data_start + begin)
            return entry if entry.nbytes == end - begin else None
    return None


def read_header(store: ObjectStore, key: str) -> dict[str, TensorEntry]:
    """The tensors of a file within an artifact."""
    return parse_header(lambda n: store.read_range(key, 0, n), key, store.size(key), store.url(key), ArtifactError)


def encode_header(specs: Mapping[str, TensorSpec]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, spec in specs.items():
        header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (end, end + spec.nbytes)}
        end += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def file_size(specs: Mapping[str, TensorSpec]) -> int:
    return len(encode_header(specs)) + sum(spec.nbytes for spec in specs.values())


def encode_file(specs: Mapping[str, TensorSpec], content: Callable[[str], Iterable[Bytes]]) -> Iterator[Bytes]:
    """A whole file as a stream. `content(name)` is asked for each tensor's bytes, in the order of `specs`."""
    yield encode_header(specs)
    for name, spec in specs.items():
        written = 0
        for chunk in content(name):
            written += len(chunk)
            yield chunk
        if written != spec.nbytes:
            raise ValueError(f"{name} was declared with {spec.nbytes} bytes, but {written} were given.")
