"""Turn a PiSSA adapter that was trained elsewhere into a LoRA for the original model, or into a merged model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from pissa_serve.actors.adapters import pissa_starts
from pissa_serve.actors.adapters.continuation import check_unconverted, not_from
from pissa_serve.actors.adapters.conversion_request import ConvertRequest
from pissa_serve.actors.adapters.export import Update, export_merged, export_peft
from pissa_serve.actors.adapters.peft_import import PeftAdapter, read_any_adapter
from pissa_serve.actors.adapters.pissa_starts import PissaStart
from pissa_serve.actors.formats.byte_reader import ByteReader
from pissa_serve.actors.formats.checkpoint import CheckpointReader, Factors
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.fingerprint import fingerprint, tensor_digests
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.residuals import refuse_residual
from pissa_serve.actors.formats.source import ModelSource, resolve_source
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.models.transformers.outline import read_whole_model
from pissa_serve.actors.pissa.claim import WORK, Claim
from pissa_serve.actors.pissa.destination import read_manifest
from pissa_serve.actors.pissa.plan import ADAPTER_KEY, CHECKPOINT, RESIDUAL
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ArtifactError, ConflictError, ModelError, PissaError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import Manifest, SourceRecord


@dataclass(frozen=True)
class Converted:
    location: str
    model: str
    """The original."""
    quantized: bool
    """Whether it was trained on a 4-bit residual, whose rounding the result does not have."""


def convert(request: ConvertRequest) -> Converted:
    """One process, which holds one layer's factors and a part of one weight at a time, or for an SVD the whole."""
    output = open_store(request.output)
    _check_empty(output)
    manifest = _manifest(request.artifact) if request.artifact else None
    source = _original(request, manifest)
    architecture = outline_of(source)
    adapter = read_any_adapter(open_store(request.adapter), architecture, source.name)
    check_unconverted(adapter)
    if manifest and request.verify:
        _check_named_residual(adapter, manifest)
    start = _start(request, adapter, source, architecture)
    pissa_starts.check_pair(adapter, start, source, architecture, request.verify)
    settings = _half_of_the_result(adapter, start)
    update = Update(_Differences(adapter, start, settings), settings, _record(source, manifest), rank_multiple=2)
    with _writing(output):
        if request.merged:
            export_merged(update, source, architecture, output.location, request.dtype)
        else:
            dtype = request.dtype or "float32"
            export_peft(update, source, architecture, output.location, dtype, request.expert_format, request.engine)
    return Converted(output.location, source.name, bool(manifest and manifest.settings.quantize))


def difference(trained: Factors, start: Factors) -> Factors:
    """BA − B₀A₀ = [B, BT − B₀]·[A − TA₀; A₀], for any T.

    The T that brings TA₀ nearest to A makes the two terms orthogonal. So nothing large cancels, and the result can be
    rounded to 16 bits, whatever the order, the signs and the number of the start's components.
    """
    a, b, a0, b0 = (factor.double() for factor in (*trained, *start))
    mixing = a @ torch.linalg.pinv(a0)
    return torch.cat((a - mixing @ a0, a0)).float(), torch.cat((b, b @ mixing - b0), 1).float()


class _Differences:
    """A writer asks for each projection more than once, so the present layer's are kept."""

    def __init__(self, adapter: PeftAdapter, start: PissaStart, settings: LoraSettings) -> None:
        self._adapter, self._start, self._settings = adapter, start, settings
        self._reader = TensorReader(adapter.store, adapter.entries)
        self._layer: int | None = None
        self._kept: dict[str, Factors] = {}

    def __call__(self, projection: Projection) -> Factors:
        if projection.layer != self._layer:
            self._layer, self._kept = projection.layer, {}
        if projection.name not in self._kept:
            self._kept[projection.name] = self._padded(projection)
        return self._kept[projection.name]

    def _padded(self, projection: Projection) -> Factors:
        rank, scale = 2 * projection.rank_under(self._settings), self._settings.scale
        whole_a, whole_b = torch.zeros(rank, projection.in_features), torch.zeros(projection.out_features, rank)
        if found := self._adapter.found.get(projection.name):
            a, b = self._adapter.stored(self._reader, projection)
            b = b * (found.scale / scale)
            if projection.name in self._start.ranks:
                a0, b0 = self._start.read(projection)
                a, b = difference((a, b), (a0, b0 * (self._start.scale / scale)))
            whole_a[: len(a)], whole_b[:, : len(a)] = a, b
        return whole_a, whole_b


def _half_of_the_result(adapter: PeftAdapter, start: PissaStart) -> LoraSettings:
    """Exports double these ranks. The result needs the adapter's rank and the start's together."""
    halves = {p: (adapter.found[p.name].rank + start.ranks.get(p.name, 0) + 1) // 2 for p in adapter.projections}
    expert_rank = max((half for p, half in halves.items() if p.expert is not None), default=None)
    rank = max((half for p, half in halves.items() if p.expert is None), default=expert_rank or 1)
    changes = {"rank": rank, "expert_rank": expert_rank, "alpha": adapter.settings.scale * rank}
    return adapter.settings.model_copy(update=changes)


def _start(request: ConvertRequest, adapter: PeftAdapter, source: ModelSource, architecture: Outline) -> PissaStart:
    if request.artifact:
        store = open_store(request.artifact).at(CHECKPOINT)
        return pissa_starts.start_of_job(adapter, CheckpointReader(store, read_index(store)), architecture)
    if request.initial:
        initial = read_any_adapter(open_store(request.initial), architecture, source.name)
        return pissa_starts.start_of_initial(initial, source)
    if request.residual:
        residual = resolve_source(request.residual)
        return pissa_starts.start_of_residual(adapter, source, architecture, residual, outline_of(residual))
    return pissa_starts.start_by_svd(adapter, source)


def _manifest(artifact: str) -> Manifest:
    if (manifest := read_manifest(store := open_store(artifact))) is None:
        raise ArtifactError(f"{store.location} has no manifest.json. Name the --output of `pissa init`.")
    return manifest


def _check_named_residual(adapter: PeftAdapter, manifest: Manifest) -> None:
    """The starts of related models are too much alike for the numbers to tell, so a name that still holds is heeded."""
    folder, _, last = adapter.config.base_name.rstrip("/").rpartition("/")
    if last != RESIDUAL or not folder.startswith("/"):
        return
    try:
        named = read_manifest(open_store(folder))
    except PissaError:  # it is only a name
        return
    if named and named.files.get(ADAPTER_KEY) != manifest.files.get(ADAPTER_KEY):
        raise not_from(
            "this artifact",
            f"its base_model_name_or_path is the residual of {folder}, which has another start. Give that as "
            "--artifact or, if it has been replaced since, --no-verify",
        )


def _original(request: ConvertRequest, manifest: Manifest | None) -> ModelSource:
    if request.model or manifest is None:
        source = resolve_source(request.model or "", request.revision)
    else:
        try:
            source = resolve_source(manifest.source.model, manifest.source.revision)
        except ModelError as error:
            raise ModelError(f"{error} That was the artifact's original model. Say where it is with --model.") from None
    if manifest is None:
        refuse_residual(source)
    return source


def outline_of(source: ModelSource) -> Outline:
    return read_architecture(source.config, source.shapes) or read_whole_model(source.config, source.shapes)


def _record(source: ModelSource, manifest: Manifest | None) -> SourceRecord:
    """It reads the whole model, unless the files are known to be those that the artifact was made from."""
    if manifest and manifest.source_stamp == source.stamp:
        return manifest.source
    found = fingerprint(source.tensors, tensor_digests(ByteReader(source.files, source.tensors)))
    if manifest and found != manifest.source.fingerprint:
        raise ModelError(
            f"The artifact was made from {manifest.source.model} (fingerprint {manifest.source.fingerprint[:12]}), "
            f"and {source.name} has other weights ({found[:12]}). Name the original with --model."
        )
    return source.record(found)


@contextmanager
def _writing(output: ObjectStore) -> Iterator[None]:
    """Holds an empty destination, and leaves it empty after a failure."""
    with Claim(output) as claim:
        _check_empty(output)
        try:
            yield
        except BaseException:
            claim.confirm()
            for key in list(_files(output)):
                output.delete(key)
            raise


def _check_empty(output: ObjectStore) -> None:
    if key := next(_files(output), None):
        raise ConflictError(f"{output.location} already holds {key}. Nothing is overwritten: choose another --output.")


def _files(output: ObjectStore) -> Iterator[str]:
    return (info.key for info in output.list() if not info.key.startswith(f"{WORK}/claim-"))
