"""Add new adapters to the store. Those with an origin are read beside the calls."""

import functools

from pissa_serve.actors.adapters import origins
from pissa_serve.actors.adapters.continuation import continued_settings
from pissa_serve.actors.adapters.flat_layout import FlatLayout
from pissa_serve.actors.adapters.peft_checks import check_plain
from pissa_serve.actors.adapters.peft_import import read_any_adapter, read_peft_adapter
from pissa_serve.actors.adapters.pissa_starts import check_pair, placed_start, start_of_job
from pissa_serve.actors.adapters.spec import AdapterSpec, FromCheckpoint, FromPeft, Origin
from pissa_serve.actors.adapters.store import AdapterStore
from pissa_serve.actors.adapters.transfers import Transfer, Transfers
from pissa_serve.actors.distributed.agreement import together
from pissa_serve.actors.formats.checkpoint import CheckpointReader
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.projection import HEAD, select_projections
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.pissa.cache import PissaCache, Start
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ArtifactError, ConflictError, JobCancelledError, PissaError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import SourceRecord


class Creator:
    """With an origin, `spec` must have its settings and kind. A frozen adapter can only be run forward."""

    def __init__(
        self,
        stage: Stage,
        base: SourceRecord,
        store: AdapterStore,
        pissa: PissaCache,
        transfers: Transfers,
        source: ModelSource,
    ) -> None:
        self._source = source
        self._judges = stage.groups.place.rank == 0
        """Whether this rank compares a PEFT adapter with the base's weights. The others hear of a refusal."""
        self._stage, self._base, self._store, self._pissa, self._transfers = stage, base, store, pissa, transfers
        self._layout = functools.lru_cache(64)(self._new_layout)
        self._reading: dict[str, Transfer] = {}
        self.ended: dict[str, PissaError | None] = {}
        """What `begin` has begun and has since ended, until the caller takes it out."""

    def create(self, name: str, spec: AdapterSpec, origin: Origin, frozen: bool) -> None:
        """Waits for the origin to be read."""
        layout = self._checked_layout(name, spec, frozen)
        if origin is not None:
            tensors = together(lambda: self._read(spec, layout, origin))
        elif spec.init != "lora":
            tensors = self._from_decomposition(spec, layout, spec.init)
        else:
            tensors = together(lambda: origins.fresh(spec, layout))
        self._add(name, spec, layout, frozen, tensors)

    def begin(self, name: str, spec: AdapterSpec, origin: Origin, frozen: bool) -> None:
        if origin is None:
            self.create(name, spec, None, frozen)
            self.ended[name] = None
            return
        layout = self._checked_layout(name, spec, frozen)

        def end(tensors: origins.Tensors | PissaError) -> None:
            del self._reading[name]
            try:
                if isinstance(tensors, PissaError):
                    raise tensors
                self._add(name, spec, layout, frozen, tensors)
                self.ended[name] = None
            except PissaError as error:
                self.ended[name] = error

        size = self._store.check_new(name, spec, layout, frozen)["device"]
        self._reading[name] = self._transfers.begin(
            lambda: self._read(spec, layout, origin), end, may_end=lambda: self._store.can_take(size)
        )

    def cancel(self, name: str) -> bool:
        """Whether it was still being read."""
        if name not in self._reading:
            return False
        self._transfers.drop(self._reading.pop(name))
        self.ended[name] = JobCancelledError("The adapter was deleted before it had been read.")
        return True

    def _checked_layout(self, name: str, spec: AdapterSpec, frozen: bool) -> FlatLayout:
        if name in self._reading:
            raise ConflictError(f"There already is an adapter {name}.")
        layout = self._layout(spec.settings)
        self._store.check_new(name, spec, layout, frozen)
        return layout

    def _new_layout(self, settings: LoraSettings) -> FlatLayout:
        targeted = select_projections(self._stage.architecture.projections, settings)
        return FlatLayout(self._stage.sites.values(), targeted, settings)

    def _add(self, name: str, spec: AdapterSpec, layout: FlatLayout, frozen: bool, tensors: origins.Tensors) -> None:
        build = functools.partial(origins.on_device, tensors, spec, layout, frozen, self._stage.groups.device)
        self._store.add(name, spec, layout, frozen, build)

    def _from_decomposition(self, spec: AdapterSpec, layout: FlatLayout, init: Start) -> origins.Tensors:
        targeted = select_projections(self._stage.architecture.projections, spec.settings)
        decomposed = self._pissa.prepare([p for p in targeted if p.name != HEAD], spec.settings, init)
        tensors = together(lambda: origins.fresh(spec, layout, decomposed))
        self._store.count_cache(self._pissa.nbytes, self._pissa.clear)
        return tensors

    def _read(self, spec: AdapterSpec, layout: FlatLayout, origin: FromCheckpoint | FromPeft) -> origins.Tensors:
        store = open_store(origin.location)
        if isinstance(origin, FromCheckpoint):
            index = read_index(store)
            index.check_base(self._base.model, self._base.fingerprint)
            _check_unchanged(origin, spec, index.settings, index.init)
            if origin.optimizer and "exp_avg" not in index.kinds:
                raise ArtifactError("The checkpoint was saved without optimizer state. Load only its weights.")
            return origins.from_checkpoint(layout, CheckpointReader(store, index), origin.optimizer)
        if origin.start is not None:
            return self._read_continued(spec, layout, origin, origin.start)
        adapter = read_peft_adapter(store, self._stage.architecture, self._base)
        _check_unchanged(origin, spec, adapter.settings, "lora")
        if self._judges:
            check_plain(adapter, self._source, self._stage.architecture)
        return {"weight": origins.filled(layout, functools.partial(adapter.read, TensorReader(store, adapter.entries)))}

    def _read_continued(self, spec: AdapterSpec, layout: FlatLayout, origin: FromPeft, job: str) -> origins.Tensors:
        architecture, store = self._stage.architecture, open_store(job)
        adapter = read_any_adapter(open_store(origin.location), architecture, self._base.model)
        index = read_index(store)
        index.check_base(self._base.model, self._base.fingerprint)
        _check_unchanged(origin, spec, continued_settings(adapter, index, architecture), "pissa")
        start = start_of_job(adapter, CheckpointReader(store, index), architecture)
        if self._judges:
            check_pair(adapter, start, self._source, architecture)
        reader = TensorReader(adapter.store, adapter.entries)
        return {
            "weight": origins.filled(layout, lambda p: adapter.read(reader, p, spec.settings)),
            "start": origins.filled(layout, lambda p: placed_start(adapter, start, p, p.rank_under(spec.settings))),
        }


def _check_unchanged(origin: FromCheckpoint | FromPeft, spec: AdapterSpec, settings: LoraSettings, init: str) -> None:
    if (spec.settings, spec.init) != (settings, init):
        raise ArtifactError(f"The adapter at {origin.location} does not have the settings that were asked for.")
