"""The sampling requests under way on a pool, advanced a few tokens at a time between training passes."""

from collections import Counter
from collections.abc import Sequence

from pissa_serve.actors.adapters.store import AdapterStore
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.models.packing import fill
from pissa_serve.actors.sampling.generation import Generation, advance
from pissa_serve.actors.sampling.orders import SamplerSettings, SampleWork, sample_length
from pissa_serve.actors.sampling.stopping import StopRules
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.sampling import SampleResult


class Sampler:
    def __init__(self, stage: Stage, store: AdapterStore, stops: StopRules, settings: SamplerSettings) -> None:
        self._stage, self._store, self._stops, self._settings = stage, store, stops, settings
        self._generations: dict[str, Generation] = {}

    def run(self, new: Sequence[SampleWork], steps: int) -> dict[str, SampleResult | PissaError]:
        ended: dict[str, SampleResult | PissaError] = {}
        for work in new:
            try:
                self._admit(work)
            except PissaError as error:
                ended[work.id] = error
        # One sampler's requests are neighbours, so that its adapter multiplies them together.
        waiting = sorted(self._generations.values(), key=lambda generation: generation.work.sampler or "")
        for tenants in self._store.in_groups([g.work.sampler for g in waiting], self._settings.mixing):
            for index, tenant in tenants.items():
                if isinstance(tenant, PissaError):
                    waiting[index].outcome = tenant
            group = {waiting[index]: tenant for index, tenant in tenants.items() if not isinstance(tenant, PissaError)}
            fresh = [generation for generation in group if not generation.cache.length]
            sizes = [len(generation.work.request.prompt) for generation in fresh]
            for indices in fill(range(len(fresh)), sizes, self._settings.micro_batch_tokens):
                advance(self._stage, [fresh[i] for i in indices], [group[fresh[i]] for i in indices])
            for _ in range(steps):
                if not (group := {g: tenant for g, tenant in group.items() if g.outcome is None}):
                    break
                advance(self._stage, list(group), list(group.values()))
        for generation in waiting:
            if generation.outcome is not None:
                ended[generation.work.id] = generation.outcome
                del self._generations[generation.work.id]
        return ended

    def _admit(self, work: SampleWork) -> None:
        length = sample_length(work.request, self._stage.architecture.vocab_size, self._settings)
        self._stops.check(work.request)
        loads: Counter[int] = Counter()
        for generation in self._generations.values() if self._settings.mixing else ():
            loads[generation.replica] += len(generation.live)
        replica = min(range(self._stage.groups.dp.size()), key=loads.__getitem__)
        self._generations[work.id] = Generation(work, length, replica, self._stops)
