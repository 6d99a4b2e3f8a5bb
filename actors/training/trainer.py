"""One rank of a trainer pool. It needs `torch.distributed` and no Ray."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from pissa_serve.actors.adapters import origins
from pissa_serve.actors.adapters.flat_layout import FlatLayout
from pissa_serve.actors.adapters.optimizer import adam_step
from pissa_serve.actors.adapters.peft_import import read_peft_adapter
from pissa_serve.actors.adapters.saving import Save, begin_save
from pissa_serve.actors.adapters.spec import AdapterSpec, FromCheckpoint, FromPeft, Origin
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.adapters.store import AdapterStore
from pissa_serve.actors.distributed.agreement import from_all_ranks, together
from pissa_serve.actors.distributed.memory import keep_freed_memory
from pissa_serve.actors.formats.checkpoint import CheckpointReader
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex, read_index
from pissa_serve.actors.formats.fingerprint import fingerprint, tensor_digests
from pissa_serve.actors.formats.projection import HEAD, select_projections
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.megatron.process_groups import join
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.pissa.cache import PissaCache
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.sampling.sampler import Sampler
from pissa_serve.actors.sampling.stopping import StopRules
from pissa_serve.actors.storage.store import open_store
from pissa_serve.actors.training.budgets import choose_budgets
from pissa_serve.actors.training.orders import StoreStatus, TrainerSettings, Work, check_data
from pissa_serve.actors.training.passes import run_pass
from pissa_serve.clients.errors import ArtifactError, InvalidRequestError, PissaError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import SourceRecord
from pissa_serve.clients.schemas.pools import Budgets
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.clients.schemas.training import AdamSettings, PassResult, StepResult

Result = TypeVar("Result")


class Trainer:
    """Every rank gets every call, in the same order, and every call names its adapter.

    A `PissaError` is raised or returned by all ranks alike and leaves them in step. After any other error the group
    must be rebuilt. Results that can be large are returned by the first rank alone.
    """

    def __init__(self, source: ModelSource, architecture: Architecture, settings: TrainerSettings) -> None:
        self._settings = settings
        self._groups = groups = join(settings.layout)
        weights = TensorReader(source.fetch(groups.place.rank), source.tensors)
        self._writer = ThreadPoolExecutor(1)
        hashing = self._writer.submit(
            tensor_digests, TensorReader(source.fetch(), source.tensors), groups.place.rank, settings.layout.ranks
        )
        self.stage = Stage(
            architecture,
            groups,
            weights,
            getattr(torch, settings.dtype),
            kernels=settings.kernels,
            recompute=settings.recompute,
        )
        digests = {name: digest for part in from_all_ranks(hashing.result()) for name, digest in part.items()}
        self._base = source.record(fingerprint(source.tensors, digests))
        self._budgets = budgets = choose_budgets(self.stage, settings)
        self.store = AdapterStore(groups.device, budgets.device_bytes, settings.host_bytes, open_store(settings.spill))
        self.pissa = PissaCache(self.stage, source, weights)
        self._sampler = Sampler(self.stage, self.store, StopRules(source), settings.for_sampler(budgets))
        self._saves: dict[str, Save] = {}
        if groups.device.type == "cpu":
            keep_freed_memory()
        self._layout = functools.lru_cache(64)(self._new_layout)

    def base(self) -> SourceRecord:
        return self._base

    def budgets(self) -> Budgets:
        return self._budgets

    def status(self) -> StoreStatus:
        store = self.store
        return StoreStatus(store.tiers(), dict(store.used), dict(store.moves), dict(store.moved_bytes))

    def create(self, name: str, spec: AdapterSpec, origin: Origin = None, frozen: bool = False) -> None:
        """With an origin, `spec` must have its settings and kind. A frozen adapter can only be run forward."""
        layout = self._layout(spec.settings)
        self.store.check_new(name, spec, layout, frozen)
        if origin is None and spec.init == "pissa":
            tensors = self._from_decomposition(spec, layout)
        else:
            tensors = together(lambda: self._read(spec, layout, origin))
        build = functools.partial(origins.on_device, tensors, spec, layout, frozen, self._groups.device)
        self.store.add(name, spec, layout, frozen, build)

    def freeze(self, name: str, frozen_name: str) -> None:
        """Keep the adapter as it is now, to sample from while training goes on."""
        adapter = self._trainable(self.store.resident(name))
        self.store.add(frozen_name, adapter.spec, adapter.layout, True, adapter.frozen_copy)

    def delete(self, name: str) -> None:
        self.store.remove(name)

    def evict(self, name: str) -> None:
        self.store.evict(name)

    def run(
        self, works: Sequence[Work], backward: bool, micro_batch_tokens: int | None = None
    ) -> list[PassResult | PissaError] | None:
        """One result for each work, whose failure touches no other. With `backward`, an adapter may appear once."""
        results: dict[int, PassResult | PissaError] = {}
        for adapters in self.store.in_groups([work.adapter for work in works], self._settings.mixing):
            results |= self._run_group(
                works, adapters, backward, micro_batch_tokens or self._budgets.micro_batch_tokens
            )
        return self._from_first_rank([results[index] for index in range(len(works))])

    def step(self, steps: Sequence[tuple[str, AdamSettings]]) -> list[StepResult | PissaError]:
        results: list[StepResult | PissaError] = []
        for name, settings in steps:
            try:
                results.append(adam_step(self._trainable(self.store.resident(name)), settings, self._groups))
            except PissaError as error:
                results.append(error)
        return results

    def sample(self, new: Sequence[SampleWork], steps: int) -> dict[str, SampleResult | PissaError] | None:
        """Start the new requests, give all unfinished ones up to `steps` more tokens, and return those that ended."""
        return self._from_first_rank(self._sampler.run(new, steps))

    def begin_save(self, name: str, location: str, optimizer: bool = True) -> None:
        """Copy the adapter and start writing it. With `optimizer`, Adam's state and a pending gradient are included."""
        adapter = self._trainable(self.store.resident(name))
        self._saves[location] = begin_save(
            adapter, self._groups, self._base, open_store(location), optimizer, self._writer
        )

    def finish_save(self, location: str, wait: bool = True) -> CheckpointIndex | None:
        """Publish the checkpoint. Without `wait`, None means that it is still being written: ask again later."""
        save = self._saves.pop(location)
        if (index := save.finish(wait)) is None:
            self._saves[location] = save
        return index

    def _new_layout(self, settings: LoraSettings) -> FlatLayout:
        targeted = select_projections(self.stage.architecture.projections, settings)
        return FlatLayout(self.stage.sites.values(), targeted, settings)

    def _from_decomposition(self, spec: AdapterSpec, layout: FlatLayout) -> origins.Tensors:
        targeted = select_projections(self.stage.architecture.projections, spec.settings)
        self.pissa.prepare([p for p in targeted if p.name != HEAD], spec.settings)
        tensors = together(lambda: origins.fresh(spec, layout, self.pissa))
        self.store.count_cache(self.pissa.nbytes, self.pissa.clear)
        return tensors

    def _read(self, spec: AdapterSpec, layout: FlatLayout, origin: Origin) -> origins.Tensors:
        if origin is None:
            return origins.fresh(spec, layout, self.pissa)
        store = open_store(origin.location)
        if isinstance(origin, FromCheckpoint):
            index = read_index(store)
            index.check_base(self._base.model, self._base.fingerprint)
            _check_unchanged(origin, spec, index.settings, index.init)
            if origin.optimizer and "exp_avg" not in index.kinds:
                raise ArtifactError("The checkpoint was saved without optimizer state. Load only its weights.")
            return origins.from_checkpoint(layout, CheckpointReader(store, index), origin.optimizer)
        adapter = read_peft_adapter(store, self.stage.architecture, self._base)
        _check_unchanged(origin, spec, adapter.settings, "lora")
        return {"weight": origins.filled(layout, functools.partial(adapter.read, TensorReader(store, adapter.entries)))}

    def _run_group(
        self,
        works: Sequence[Work],
        adapters: Mapping[int, AdapterState | PissaError | None],
        backward: bool,
        tokens: int,
    ) -> dict[int, PassResult | PissaError]:
        results: dict[int, PassResult | PissaError] = {}
        ready = {}
        for index, adapter in adapters.items():
            try:
                ready[index] = self._checked(works[index], adapter, backward)
            except PissaError as error:
                results[index] = error
        if ready:
            outcomes = run_pass(self.stage, [works[index] for index in ready], list(ready.values()), backward, tokens)
            results.update(zip(ready, outcomes, strict=True))
        return results

    def _checked(self, work: Work, adapter: AdapterState | PissaError | None, backward: bool) -> AdapterState | None:
        if isinstance(adapter, PissaError):
            raise adapter
        check_data(work.data, work.loss, self.stage.architecture.vocab_size, self._settings.max_sequence_tokens)
        return self._trainable(adapter) if backward else adapter

    def _trainable(self, adapter: AdapterState | None) -> AdapterState:
        if adapter is None or adapter.frozen:
            raise InvalidRequestError("The base and frozen adapters can only be run forward.")
        return adapter

    def _from_first_rank(self, result: Result) -> Result | None:
        return result if self._groups.place.rank == 0 else None


def _check_unchanged(origin: FromCheckpoint | FromPeft, spec: AdapterSpec, settings: LoraSettings, init: str) -> None:
    if (spec.settings, spec.init) != (settings, init):
        raise ArtifactError(f"The adapter at {origin.location} does not have the settings that were asked for.")
