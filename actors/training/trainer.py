"""One rank of a trainer pool. It needs `torch.distributed` and no Ray."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from pissa_serve.actors.adapters.creation import Creator
from pissa_serve.actors.adapters.ledger import Ledger
from pissa_serve.actors.adapters.optimizer import adam_step, drop_gradient
from pissa_serve.actors.adapters.saving import Saver
from pissa_serve.actors.adapters.spec import AdapterSpec, Origin
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.adapters.store import AdapterStore
from pissa_serve.actors.adapters.transfers import Transfers
from pissa_serve.actors.distributed.memory import keep_freed_memory
from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.formats.shared_fingerprint import shared_fingerprint
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.megatron.process_groups import join
from pissa_serve.actors.models.transformers.outline import WholeModel
from pissa_serve.actors.pissa.cache import PissaCache
from pissa_serve.actors.sampling.sampler import SamplingEngine
from pissa_serve.actors.sampling.stopping import StopRules
from pissa_serve.actors.storage.store import open_store
from pissa_serve.actors.training import calls
from pissa_serve.actors.training.bases import load_base
from pissa_serve.actors.training.budgets import choose_budgets
from pissa_serve.actors.training.calls import News, Passed, Reply
from pissa_serve.actors.training.orders import PassWork, StoreStatus, TrainerSettings
from pissa_serve.actors.training.passes import run_pass
from pissa_serve.clients.errors import InvalidRequestError, PissaError
from pissa_serve.clients.schemas.training import AdamSettings, StepResult

Result = TypeVar("Result")


class Trainer:
    """Every rank gets every call, in the same order, and every call names its adapter.

    A `PissaError` is raised or returned by all ranks alike and leaves them in step. After any other error the group
    must be rebuilt. A pool calls only `handle`. The other methods serve a caller in the same process.
    """

    def __init__(self, source: ModelSource, architecture: Architecture | WholeModel, settings: TrainerSettings) -> None:
        self._mixing = settings.mixing
        self._groups = groups = join(settings.layout)
        weights = TensorReader(source.files, source.tensors)
        self.stage, new_cache = load_base(source, architecture, groups, weights, settings)
        self.base = source.record(shared_fingerprint(weights))
        self.budgets = budgets = choose_budgets(self.stage, settings)
        self._transfers = transfers = Transfers(groups.device)
        ledger = Ledger(budgets.device_bytes, settings.host_bytes)
        self.store = AdapterStore(groups.device, ledger, open_store(settings.spill), transfers)
        self.pissa = PissaCache(self.stage, source, weights, self.base.fingerprint)
        self._creator = Creator(self.stage, self.base, self.store, self.pissa, transfers, source)
        self._saver = Saver(groups, self.base, transfers)
        cache = new_cache(budgets.cache_tokens)
        self._sampler = SamplingEngine(self.stage, cache, self.store, StopRules(source), settings.for_sampler(budgets))
        if groups.device.type == "cpu":
            keep_freed_memory()

    def handle(self, call: RankCall[Result]) -> Reply[Result]:
        """Transfers end only after a call, so the next one finds the adapters where this reply says that they are."""
        try:
            result = self._obey(call)
        except PissaError as refusal:
            result = refusal
        self._transfers.settle()
        news = News(
            created=_taken(self._creator.ended),
            fetched=_taken(self.store.fetched),
            saved=_taken(self._saver.ended),
            moved=_taken(self.store.ledger.moved),
            can_swap=self.store.can_swap,
        )
        return Reply(result, news)

    def status(self) -> StoreStatus:
        ledger = self.store.ledger
        return StoreStatus(ledger.tiers(), dict(ledger.used), dict(ledger.moves), dict(ledger.moved_bytes))

    def create(self, name: str, spec: AdapterSpec, origin: Origin = None, frozen: bool = False) -> None:
        self._creator.create(name, spec, origin, frozen)

    def freeze(self, name: str, frozen_name: str) -> None:
        adapter = _trainable(self.store.resident(name))
        self.store.add(frozen_name, adapter.spec, adapter.layout, True, adapter.frozen_copy)

    def delete(self, name: str) -> None:
        self._sampler.forget(name)
        if not self._creator.cancel(name):
            self.store.remove(name)

    def run(
        self,
        works: Sequence[PassWork],
        backward: bool,
        micro_batch_tokens: int | None = None,
        prefetch: Sequence[str] = (),
    ) -> list[Passed | PissaError]:
        results: dict[int, Passed | PissaError] = {}
        names, tokens = [work.adapter for work in works], micro_batch_tokens or self.budgets.micro_batch_tokens
        kept = [name for name in names if name is not None]
        for group in self.store.in_groups(names, self._mixing):
            results |= {index: error for index in group if (error := _refusal(works[index], group[index], backward))}
            ready = {index: adapter for index, adapter in group.items() if index not in results}
            # An earlier group's prefetch would only be pushed out again by the next group.
            meanwhile = self.store.prefetching(prefetch, kept) if len(works) - 1 in group else nullcontext()
            if ready:
                own = [works[index] for index in ready]
                results.update(
                    zip(ready, run_pass(self.stage, own, _loaded(ready), backward, tokens, meanwhile), strict=True)
                )
            ready.clear()
        return [results[index] for index in range(len(works))]

    def step(self, steps: Sequence[tuple[str, AdamSettings | None]]) -> list[StepResult | PissaError]:
        results: list[StepResult | PissaError] = []
        for name, settings in steps:
            try:
                results.append(self._step(name, settings))
            except PissaError as error:
                results.append(error)
        return results

    def _step(self, name: str, settings: AdamSettings | None) -> StepResult:
        adapter = _trainable(self.store.resident(name))
        return adam_step(adapter, settings, self._groups) if settings else drop_gradient(adapter)

    def _obey(self, call: RankCall[Any]) -> Any:
        match call:
            case calls.RunPass():
                return self.run(call.works, call.backward, call.micro_batch_tokens, call.prefetch)
            case calls.TakeSteps():
                return self.step(call.steps)
            case calls.RunSampling():
                self._sampler.cancel(call.cancelled)
                ended = self._sampler.run(call.new, call.steps)
                return ended if self._groups.place.rank == 0 else {}
            case calls.Peek():
                return self._sampler.peek(call.heard) if self._groups.place.rank == 0 else {}
            case calls.Poll():
                could_swap = self.store.can_swap
                ended_transfers = self._creator.ended, self.store.fetched, self._saver.ended
                return self._transfers.settle(
                    call.seconds, lambda: any(ended_transfers) or self.store.can_swap != could_swap
                )
            case calls.BeginCreate():
                return self._creator.begin(call.name, call.spec, call.origin, call.frozen)
            case calls.BeginFetch():
                return self.store.begin_fetch(call.name)
            case calls.BeginSave():
                return self._saver.begin(_trainable(self.store.readable(call.name)), call.location, call.optimizer)
            case calls.Freeze():
                return self.freeze(call.name, call.frozen_name)
            case calls.Delete():
                return self.delete(call.name)
            case calls.Status():
                return self.status()
            case calls.Describe():
                return self.base, self.budgets
        raise TypeError(f"A trainer does not take {type(call).__name__}.")


def _taken(ended: dict[str, Any]) -> dict[str, Any]:
    taken = dict(ended)
    ended.clear()
    return taken


def _loaded(adapters: dict[int, AdapterState | PissaError | None]) -> list[AdapterState | None]:
    return [adapter for adapter in adapters.values() if not isinstance(adapter, PissaError)]


def _refusal(work: PassWork, adapter: AdapterState | PissaError | None, backward: bool) -> PissaError | None:
    if isinstance(adapter, PissaError):
        return adapter
    if backward and (adapter is None or adapter.frozen):
        return InvalidRequestError(_FORWARD_ONLY)
    if backward and adapter and not work.first and "partial" not in adapter.tensors:
        return InvalidRequestError("An earlier piece of the request has failed. The request has changed nothing.")
    return None


_FORWARD_ONLY = "The base and frozen adapters can only be run forward."


def _trainable(adapter: AdapterState) -> AdapterState:
    if adapter.frozen:
        raise InvalidRequestError(_FORWARD_ONLY)
    return adapter
