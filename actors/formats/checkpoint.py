"""The tensors of an adapter checkpoint. Write every shard, then the index (see checkpoint_index)."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex, Kind, ShardFile, factor_specs, shard_specs
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.tensor_files import encode_header, read_header
from pissa_serve.actors.formats.tensor_reader import TensorReader, is_finite, tensor_bytes
from pissa_serve.actors.storage.store import Bytes, ObjectStore
from pissa_serve.clients.errors import ArtifactError, NotFoundError
from pissa_serve.clients.schemas.lora import LoraSettings

Factors = tuple[Tensor, Tensor]
"""A [r, in] and B [out, r]."""


def write_shard(
    store: ObjectStore,
    name: str,
    projections: Sequence[Projection],
    settings: LoraSettings,
    kinds: Sequence[Kind],
    factors: Callable[[Projection, Kind], Factors],
) -> ShardFile:
    """Stream one shard. `factors` is called once per pair: kind by kind, and within a kind in the order given."""

    def content() -> Iterator[Bytes]:
        yield encode_header(shard_specs(projections, settings, kinds))
        written = set()
        for kind in kinds:
            for projection in projections:
                specs = factor_specs(projection, settings, kind)
                for (key, spec), tensor in zip(specs.items(), factors(projection, kind), strict=True):
                    if tensor.shape != spec.shape:
                        raise ValueError(f"{key} must have the shape {spec.shape}, not {tuple(tensor.shape)}.")
                    if key not in written:
                        written.add(key)
                        yield tensor_bytes(tensor.float())

    record = store.write(name, content())
    return ShardFile(size=record.size, sha256=record.sha256, projections=tuple(p.name for p in projections))


class ShardReader:
    """Reads factors from shards, one open at a time. It checks shapes and values but not hashes."""

    def __init__(self, store: ObjectStore, settings: LoraSettings, shards: Mapping[str, Sequence[str]]) -> None:
        self._store = store
        self._settings = settings
        self._files = {projection: file for file, projections in shards.items() for projection in projections}
        self._file: str | None = None
        self._reader = TensorReader(store, {})

    def read(self, projection: Projection, kind: Kind = "weight") -> Factors:
        if (file := self._files.get(projection.name)) is None:
            raise ArtifactError(f"The checkpoint at {self._store.location} has nothing for {projection.name}.")
        if file != self._file:
            try:
                self._reader, self._file = self._open(file), file
            except NotFoundError:
                raise ArtifactError(f"The checkpoint is incomplete: {self._store.url(file)} is missing.") from None
        pair = []
        for name, spec in factor_specs(projection, self._settings, kind).items():
            entry = self._reader.entries.get(name)
            if entry is None or (entry.dtype, entry.shape) != (spec.dtype, spec.shape):
                raise ArtifactError(f"{self._store.url(file)} has no float32 tensor {name} of shape {spec.shape}.")
            pair.append(self._reader.read(name))
            # A pending gradient may have overflowed: the step that follows is the one to refuse it.
            if kind != "grad" and not is_finite(pair[-1]):
                raise ArtifactError(f"{name} in {self._store.url(file)} holds NaN or infinite values.")
        return pair[0], pair[1]

    def _open(self, file: str) -> TensorReader:
        return TensorReader(self._store, read_header(self._store, file))


class CheckpointReader(ShardReader):
    """Reads a finished checkpoint: `CheckpointReader(store, read_index(store))`. Shards are hashed on first use."""

    def __init__(self, store: ObjectStore, index: CheckpointIndex) -> None:
        super().__init__(store, index.settings, {file: shard.projections for file, shard in index.shards.items()})
        self.index = index
        self._intact: set[str] = set()

    def read(self, projection: Projection, kind: Kind = "weight") -> Factors:
        return super().read(projection, "weight" if kind == "start" and self.index.start_is_weight else kind)

    def _open(self, file: str) -> TensorReader:
        if file not in self._intact and self._store.measure(file).sha256 != self.index.shards[file].sha256:
            raise ArtifactError(f"{self._store.url(file)} is damaged: its hash differs from the checkpoint's index.")
        self._intact.add(file)
        return super()._open(file)
