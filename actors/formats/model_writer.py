"""Stream `source + scale·B·A` into a model's files, a few rows at a time. A negative scale gives a residual."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from pissa_serve.actors.formats.checkpoint import Factors
from pissa_serve.actors.formats.fingerprint import tensor_digests
from pissa_serve.actors.formats.model_layout import ModelLayout
from pissa_serve.actors.formats.nf4_writer import Nf4Writer
from pissa_serve.actors.formats.peft_format import FactorSource
from pissa_serve.actors.formats.projection import Projection, Stored
from pissa_serve.actors.formats.quantized_entries import QuantizedEntry
from pissa_serve.actors.formats.tensor_files import encode_file
from pissa_serve.actors.formats.tensor_reader import (
    TORCH_DTYPES,
    TensorReader,
    cast_checked,
    is_finite,
    not_finite,
    tensor_bytes,
)
from pissa_serve.actors.storage.store import CHUNK_BYTES, Bytes, ObjectStore
from pissa_serve.clients.schemas.manifest import FileRecord

Update = tuple[Stored, Tensor, Tensor]
"""Where, and the fp32 factors A and B."""


def write_model_file(
    store: ObjectStore,
    layout: ModelLayout,
    file: str,
    weights: TensorReader,
    factors: FactorSource,
    scale: float,
    on_bytes: Callable[[int], None] = lambda _: None,
) -> tuple[FileRecord, dict[str, str]]:
    """Write one of `layout.files`. Also gives the SHA-256 of each stored tensor read, for the fingerprint."""
    digests: dict[str, str] = {}

    def in_floats(name: str) -> Iterator[Bytes]:
        projections = layout.updates.get(name, [])
        origin = layout.copies.get(name, name)
        spec, digest = layout.files[file][name], hashlib.sha256()
        dtype, entry = TORCH_DTYPES[spec.dtype], weights.entries[origin]
        parts = entry.parts if isinstance(entry, QuantizedEntry) else None
        for chunk, first_row, updates in _chunks(weights, origin, projections, factors):
            if not parts:
                digest.update(tensor_bytes(chunk))
            if not spec.shape:  # masks and open bounds are kept as scalars, and may well be infinite
                chunk = chunk.to(dtype)
            elif not is_finite(chunk):
                raise not_finite(origin)
            if updates or chunk.dtype != dtype:
                chunk = cast_checked(_updated(chunk.float(), first_row, updates, scale), dtype, name)
            yield tensor_bytes(chunk)
        digests.update(tensor_digests(weights, parts) if parts else {origin: digest.hexdigest()})

    def factors_of(tensor: str) -> Factors | None:
        return factors(layout.updates[tensor][0]) if tensor in layout.updates else None

    nf4 = layout.nf4 and Nf4Writer(layout.nf4, weights, factors_of, scale, digests)

    def content(name: str) -> Iterator[Bytes]:
        yield from nf4.content(name) if nf4 and nf4.makes(name) else in_floats(name)
        on_bytes(layout.files[file][name].nbytes)

    return store.write(file, encode_file(layout.files[file], content)), digests


def _chunks(
    weights: TensorReader, name: str, projections: Sequence[Projection], factors: FactorSource
) -> Iterator[tuple[Tensor, int, list[Update]]]:
    """A tensor in storage order: each piece, its first row, and the updates to the matrix that it is part of."""
    entry = weights.entries[name]
    if not projections and not isinstance(entry, QuantizedEntry):
        for piece in weights.chunks(name):
            yield torch.frombuffer(piece, dtype=TORCH_DTYPES[entry.dtype]), 0, []
        return
    by_matrix = defaultdict(list)
    for projection in projections:
        by_matrix[projection.stored.index].append(projection)
    *stack, rows, columns = entry.shape
    step = max(1, CHUNK_BYTES // (4 * columns))
    for index in itertools.product(*map(range, stack)):
        within = by_matrix[index[0] if index else None]
        updates = [(p.stored, a.cpu().float(), b.cpu().float()) for p in within for a, b in [factors(p)]]
        for start in range(0, rows, step):
            yield weights.read(name, (*index, slice(start, start + step))), start, updates


def _updated(chunk: Tensor, first_row: int, updates: Sequence[Update], scale: float) -> Tensor:
    """Add the updates to these rows of a stored matrix, in place."""
    for stored, a, b in updates:
        if stored.transposed:
            outputs = chunk[:, stored.first_output : stored.first_output + len(b)]
            outputs.addmm_(a.T[first_row : first_row + len(chunk)], b.T, alpha=scale)
            continue
        start, stop = max(first_row, stored.first_output), min(first_row + len(chunk), stored.first_output + len(b))
        if start < stop:
            left = b[start - stored.first_output : stop - stored.first_output]
            chunk[start - first_row : stop - first_row].addmm_(left, a, alpha=scale)
    return chunk
