"""Stream `source + scale·B·A` into NF4, a few rows at a time."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pissa_serve.actors.formats import nf4
from pissa_serve.actors.formats.checkpoint import Factors
from pissa_serve.actors.formats.fingerprint import tensor_digests
from pissa_serve.actors.formats.nf4_layout import LEVELS, SCALES, STATE, TABLE, Nf4Layout, row_pieces, weight_of
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.quantized_entries import QuantizedEntry
from pissa_serve.actors.formats.tensor_reader import TensorReader, cast_checked, is_finite, not_finite, tensor_bytes
from pissa_serve.actors.storage.store import Bytes


def updated(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`weight + scale·b·a` in fp32. It is summed in fp64, so that the order of the sum does not decide a code."""
    return torch.addmm(weight.double(), b.double(), a.double(), alpha=scale).float()


def updated_rows(
    weights: TensorReader, projection: Projection, rows: range, factors: Factors | None, scale: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pieces of these rows of a projection [out, in]: as the source has them, and with the update in fp32."""
    stored, inputs = projection.stored, range(projection.in_features)
    # A piece of a transposed matrix has a little of every stored row, so that is read in one go.
    whole = weights.read(stored.tensor).T if stored.transposed else None
    a, b = (factor.double() for factor in factors) if factors else (None, None)
    for piece in row_pieces(rows, len(inputs)):
        within = slice(piece.start, piece.stop)
        weight = weights.read(stored.tensor, (within,)) if whole is None else whole[within]
        if not is_finite(weight):
            raise not_finite(stored.tensor)
        result = weight if a is None or b is None else updated(weight, a, b[within], scale)
        yield weight, cast_checked(result, torch.float32, stored.tensor)


@dataclass(frozen=True)
class Nf4Writer:
    """Makes the four tensors of each quantized matrix, and adds the hashes of what it has read to `digests`."""

    layout: Nf4Layout
    weights: TensorReader
    factors: Callable[[str], Factors | None]
    scale: float
    digests: dict[str, str]
    _scales: dict[str, Tensor] = field(default_factory=dict)

    def makes(self, name: str) -> bool:
        return weight_of(name) in self.layout.matrices

    def content(self, name: str) -> Iterator[Bytes]:
        tensor = weight_of(name)
        if name.endswith(SCALES):
            if tensor not in self._scales:  # its codes come later in the file
                deque(self._codes(tensor), maxlen=0)
            yield tensor_bytes(self._scales.pop(tensor))
        elif name.endswith(TABLE):
            yield tensor_bytes(torch.tensor(LEVELS, dtype=torch.float32))
        elif name.endswith(STATE):
            yield self.layout.state(tensor)
        else:
            yield from self._codes(tensor)

    def _codes(self, tensor: str) -> Iterator[Bytes]:
        projection, entry = self.layout.matrices[tensor], self.weights.entries[tensor]
        rows, digest, all_scales = range(projection.out_features), hashlib.sha256(), []
        for weight, values in updated_rows(self.weights, projection, rows, self.factors(tensor), self.scale):
            digest.update(tensor_bytes(weight))
            codes, scales = nf4.quantize(values)
            cast_checked(scales, getattr(torch, self.layout.dtype), tensor)  # bitsandbytes dequantizes to that
            all_scales.append(scales)
            yield tensor_bytes(codes)
        self._scales[tensor] = torch.cat(all_scales)
        if isinstance(entry, QuantizedEntry):
            self.digests.update(tensor_digests(self.weights, entry.parts))
        elif projection.stored.transposed:
            self.digests.update(tensor_digests(self.weights, [tensor]))
        else:
            self.digests[tensor] = digest.hexdigest()
