"""Stream a PEFT adapter out, and read it back by projection.

In a fused module of E experts, each with parts of rank r that together have rank R, component k of part j of expert e
is row `e·R + j·r + k` of A and column `(j·r + k)·E + e` of B. A part's rows of B are zero in the other parts' columns.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pissa_serve.actors.formats.checkpoint import Factors
from pissa_serve.actors.formats.documents import encode_object
from pissa_serve.actors.formats.peft_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftLayout, PeftModule
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.tensor_files import encode_file, read_header
from pissa_serve.actors.formats.tensor_reader import TensorReader, cast_checked, tensor_bytes
from pissa_serve.actors.storage.store import Bytes, ObjectStore
from pissa_serve.clients.schemas.manifest import FileRecord

FactorSource = Callable[[Projection], Factors]
"""It may be asked for a projection more than once."""
FUSED_BLOCK_BYTES = 32 * 2**20


def write_adapter_weights(store: ObjectStore, layout: PeftLayout, factors: FactorSource) -> FileRecord:
    dtype = getattr(torch, layout.dtype)
    producers = {
        module.key(factor): (module, blocks)
        for module in layout.modules
        for factor, blocks in (("A", _blocks_of_a), ("B", _blocks_of_b))
    }

    def padded(projection: Projection, rank: int) -> Factors:
        if projection.name in layout.adapted:
            return factors(projection)
        return torch.zeros(rank, projection.in_features), torch.zeros(projection.out_features, rank)

    def content(key: str) -> Iterator[Bytes]:
        module, blocks = producers[key]
        for block in blocks(module, lambda projection: padded(projection, module.rank)):
            yield tensor_bytes(cast_checked(block, dtype, key))

    return store.write(ADAPTER_WEIGHTS, encode_file(layout.specs, content))


def write_adapter(store: ObjectStore, layout: PeftLayout, factors: FactorSource) -> dict[str, FileRecord]:
    """The weights, and then the configuration that makes the folder loadable."""
    weights = write_adapter_weights(store, layout, factors)
    return {ADAPTER_WEIGHTS: weights, ADAPTER_CONFIG: store.put(ADAPTER_CONFIG, encode_object(layout.config))}


def _joined(module: PeftModule, expert: int, factors: FactorSource) -> Factors:
    """One pair of factors for all of an expert's parts."""
    a_parts, b_parts = zip(*map(factors, module.grid[expert]), strict=True)
    a, b = torch.cat([a.cpu() for a in a_parts]), torch.block_diag(*[b.cpu() for b in b_parts])
    return (b.T, a.T) if module.flipped else (a, b)


def _blocks_of_a(module: PeftModule, factors: FactorSource) -> Iterator[Tensor]:
    return (_joined(module, expert, factors)[0] for expert in range(len(module.grid)))


def _blocks_of_b(module: PeftModule, factors: FactorSource) -> Iterator[Tensor]:
    """Every row holds columns of all experts, so a large B takes several passes over them."""
    (rows, width), experts = module.shapes["B"], len(module.grid)
    step = max(1, FUSED_BLOCK_BYTES // (4 * width))
    for start in range(0, rows, step):
        block = torch.empty(min(step, rows - start), width // experts, experts)
        for expert in range(experts):
            block[:, :, expert] = _joined(module, expert, factors)[1][start : start + step]
        yield block


class AdapterReader:
    """Reads back what `write_adapter_weights` wrote with the same layout."""

    def __init__(self, store: ObjectStore, layout: PeftLayout) -> None:
        self.scale: float = layout.config["lora_alpha"] / layout.config["r"]
        self._reader = TensorReader(store, read_header(store, ADAPTER_WEIGHTS))
        self._places = {
            projection.name: (module, expert, part)
            for module in layout.modules
            for expert, row in enumerate(module.grid)
            for part, projection in enumerate(row)
        }
        self._last_b: dict[str, Tensor] = {}

    def get(self, projection: Projection) -> Factors | None:
        if projection.name not in self._places:
            return None
        module, expert, part = self._places[projection.name]
        row = module.grid[expert]
        width = len(row) * module.rank
        a = self._reader.read(module.key("A"), (slice(expert * width, (expert + 1) * width),))
        b = self._whole_b(module)[:, expert :: len(module.grid)]
        if module.flipped:
            a, b = b.T, a.T
        components = slice(part * module.rank, (part + 1) * module.rank)
        return a[components].contiguous(), b.split([p.out_features for p in row])[part][:, components].contiguous()

    def _whole_b(self, module: PeftModule) -> Tensor:
        """An expert's columns run through all of a fused B, so a layer's two are kept while it is being read."""
        if module.path not in self._last_b:
            self._last_b = dict(list(self._last_b.items())[-1:]) | {module.path: self._reader.read(module.key("B"))}
        return self._last_b[module.path]
