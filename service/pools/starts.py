"""Finds out what the ranks' copy of an adapter or a sampler is made from. It reads the store, so it is a transfer."""

from dataclasses import replace

from pissa_serve.actors.adapters.continuation import check_unconverted, continued_settings
from pissa_serve.actors.adapters.peft_import import read_any_adapter, read_peft_adapter
from pissa_serve.actors.adapters.spec import AdapterSpec, FromCheckpoint, FromPeft
from pissa_serve.actors.distributed.refusals import OtherBaseError
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex, read_index, shard_specs
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import ArtifactError, InvalidRequestError, UnavailableError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import SourceRecord
from pissa_serve.service.base.places import located
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.planning.state import STARTS, Request, Start
from pissa_serve.service.records.entries import Gradient
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.payloads import Frozen, Source
from pissa_serve.service.records.tables import AdapterRow


class Starts:
    def __init__(self, settings: Settings, architecture: Outline, base: SourceRecord, journal: Journal) -> None:
        self._settings, self._architecture, self._base, self._journal = settings, architecture, base, journal

    def find(self, request: Request) -> Start:
        if request.kind == "sample":
            self._check_saved(request.payload.frozen)
            return _sampler(self._settings, request.payload.frozen)
        row = self._journal.adapter(request.adapter)
        if request.kind not in STARTS:
            return self._as_it_was(row)
        start = self._stored(row, request.payload) if request.payload.location else Start(_spec(row), None)
        if not row.size:
            self._journal.reserve(request, self._snapshot_bytes(start.spec))
        return replace(start, seq=request.seq)

    def _check_saved(self, frozen: Frozen) -> None:
        """For in-flight weights. The pool may hear of a sample before it hears of their save."""
        status, error = self._journal.outcome(frozen.save) if frozen.save else (None, None)
        if status == "queued":
            raise UnavailableError("Its in-flight weights have not been saved yet.")
        if error:
            raise InvalidRequestError(f"The in-flight weights were not saved: {error['message']}")

    def _as_it_was(self, row: AdapterRow) -> Start:
        """From its snapshot or seed, with what has changed it since."""
        if row.fingerprint != self._base.fingerprint:
            raise OtherBaseError(
                f"The adapter was made for other weights ({(row.fingerprint or '')[:12]}) than {self._base.model} "
                f"now has ({self._base.fingerprint[:12]}). It is kept: start the pool on the earlier model or revision."
            )
        origin = FromCheckpoint(located(self._settings, row.snapshot)) if row.snapshot else None
        return Start(_spec(row), origin, row.snapshot_seq, tuple(self._journal.to_replay(row.id)))

    def _stored(self, row: AdapterRow, source: Source) -> Start:
        store = open_store(located(self._settings, source.location or ""))
        if source.start is not None:
            adapter = read_any_adapter(store, self._architecture, self._base.model)
            check_unconverted(adapter)
            job = open_store(located(self._settings, source.start))
            settings = continued_settings(adapter, self._index(row, job), self._architecture)
            start = Start(AdapterSpec(settings, "pissa"), FromPeft(store.location, job.location))
        elif source.peft:
            settings = read_peft_adapter(store, self._architecture, self._base).settings
            start = Start(AdapterSpec(settings, "lora"), FromPeft(store.location))
        else:
            index = self._index(row, store)
            optimizer = "exp_avg" in index.kinds if source.optimizer is None else source.optimizer
            pending = Gradient(passes=int(optimizer and "grad" in index.kinds))  # a checkpoint keeps no count
            spec, origin = AdapterSpec(index.settings, index.init), FromCheckpoint(store.location, optimizer)
            start = Start(spec, origin, gradient=pending)
        if row.settings and self._shape(_spec(row)) != self._shape(start.spec):
            raise ArtifactError(
                f"The weights at {store.location} differ from this adapter in init, rank, scale, sharing or targets. "
                "Create a new adapter from them."
            )
        return replace(start, spec=replace(start.spec, seed=row.seed, dtype=row.dtype, expert_dtype=row.expert_dtype))

    def _index(self, row: AdapterRow, store: ObjectStore) -> CheckpointIndex:
        index = read_index(store)
        if row.fingerprint == self._base.fingerprint != index.base.fingerprint:  # so no other pool would do
            raise ArtifactError(index.mismatch(self._base.model, self._base.fingerprint))
        return index

    def _snapshot_bytes(self, spec: AdapterSpec) -> int:
        targeted = select_projections(self._architecture.projections, spec.settings)
        weights = shard_specs(targeted, spec.settings, ["weight"])
        return len(spec.kinds) * sum(tensor.nbytes for tensor in weights.values())

    def _shape(self, spec: AdapterSpec) -> object:
        """The same for all spellings of the same settings."""
        targeted = select_projections(self._architecture.projections, spec.settings)
        ranks = [(p.name, p.rank_under(spec.settings)) for p in targeted]
        return spec.init, spec.settings.scale, spec.settings.expert_sharing, ranks


def _sampler(settings: Settings, frozen: Frozen) -> Start:
    index = read_index(store := open_store(located(settings, frozen.location)))
    spec = AdapterSpec(index.settings, index.init, dtype=frozen.dtype, expert_dtype=frozen.expert_dtype)
    return Start(spec, FromCheckpoint(store.location, False))


def _spec(row: AdapterRow) -> AdapterSpec:
    return AdapterSpec(
        LoraSettings.model_validate(row.settings), row.init or "lora", row.seed, row.dtype, row.expert_dtype
    )
