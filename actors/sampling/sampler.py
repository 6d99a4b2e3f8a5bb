"""The sampling requests under way on a pool, advanced a few tokens at a time between training passes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.adapters.store import AdapterStore
from pissa_serve.actors.models.adapting import adapt_with
from pissa_serve.actors.models.packing import fill
from pissa_serve.actors.models.routing import routing_shape
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.sampling.batches import Fill, fill_tokens
from pissa_serve.actors.sampling.cache import Owners, SampleCache, Scheduler
from pissa_serve.actors.sampling.drafts import Draft, Heard, draft
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.orders import SamplerSettings, SampleWork, check_wanted_routing, sample_length
from pissa_serve.actors.sampling.prefixes import Owner
from pissa_serve.actors.sampling.steps import Stepper
from pissa_serve.actors.sampling.stopping import StopRules
from pissa_serve.clients.errors import JobCancelledError, PissaError
from pissa_serve.clients.schemas.sampling import SampleResult

MIN_ROWS = 1024
"""So many samples may run at once on a replica, or as many as a micro-batch has tokens if that is more."""
TOKENS_OF_A_SAMPLE = 256
"""A request goes to a replica with one more sample to run, if that spares computing so many tokens of its prompt."""


class SamplingEngine:
    """Each data-parallel replica has a cache of its own, and a request runs on one of them."""

    def __init__(
        self, stage: Stage, cache: SampleCache, store: AdapterStore, stops: StopRules, settings: SamplerSettings
    ) -> None:
        self._stage, self._cache, self._store, self._stops, self._settings = stage, cache, store, stops, settings
        self._capacity = cache.capacity
        self._generations: list[Generation] = []
        self._schedule_of: dict[Generation, Scheduler] = {}
        self._reset()

    def cancel(self, ids: Collection[str]) -> None:
        """Forget these requests and free their blocks. Unknown ones are ignored."""
        cancelled = set(ids)
        for generation in (each for each in self._generations if each.work.id in cancelled):
            generation.error = JobCancelledError("The request was cancelled.")
            if generation in self._schedule_of:
                self._release(generation)
        self._generations = [each for each in self._generations if each.work.id not in cancelled]

    def run(self, new: Sequence[SampleWork], steps: int) -> dict[str, SampleResult | PissaError]:
        """Start the new requests, give all unfinished ones up to `steps` more tokens, and return those that ended."""
        ended: dict[str, SampleResult | PissaError] = {}
        for work in new:
            try:
                self._accept(work)
            except PissaError as error:
                ended[work.id] = error
        self._admit()
        # One adapter's requests are neighbours, since a pass wants its rows sorted by owner.
        admitted = sorted(self._schedule_of, key=lambda generation: generation.work.sampler or "") if steps else []
        for group in self._store.in_groups([each.work.sampler for each in admitted], self._settings.mixing):
            self._advance(self._loaded(admitted, group), steps)
        ended |= {each.work.id: each.outcome() for each in self._generations if not each.unfinished}
        self._generations = [each for each in self._generations if each.unfinished]
        if not self._generations:
            self._reset()
        return ended

    def forget(self, sampler: str) -> None:
        """Its name may come to stand for other weights."""
        if self._cache.reuse:
            self._cache.reuse.forget(sampler)

    def peek(self, heard: Mapping[str, Heard]) -> dict[str, Draft]:
        """The news of those unfinished requests that have any."""
        drafts = {g.work.id: draft(g, heard[g.work.id]) for g in self._generations if g.work.id in heard}
        return {request: news for request, news in drafts.items() if news.samples}

    def _reset(self) -> None:
        self._cache.reset()
        self._shared = [self._new_schedule(replica, self._capacity) for replica in range(self._stage.groups.dp.size())]

    def _new_schedule(self, replica: int, capacity: int) -> Scheduler:
        return self._cache.new_schedule(replica, capacity, max(MIN_ROWS, self._settings.micro_batch_tokens))

    def _accept(self, work: SampleWork) -> None:
        settings, vocab_size = self._settings, self._stage.architecture.vocab_size
        length = sample_length(work.request, vocab_size, settings.max_sequence_tokens, settings.cache_tokens)
        check_wanted_routing(work.request, length, routing_shape(self._stage.architecture))
        self._stops.check(work.request)
        loads: Counter[int] = Counter()
        for generation in self._generations if settings.mixing else ():
            loads[generation.replica] += len(generation.unfinished)
        reuse, owner = self._cache.reuse, self._owner(work)
        known = reuse.known(owner, work.request.prompt) if reuse and owner else [0] * len(self._shared)
        replica = min(range(len(known)), key=lambda each: TOKENS_OF_A_SAMPLE * loads[each] - known[each])
        self._generations.append(generation := Generation(work, length, replica, self._stops.ends))
        if reuse:
            generation.piece_tokens = settings.micro_batch_tokens

    def _owner(self, work: SampleWork) -> Owner | None:
        """Without mixing a result must repeat bit for bit, whatever ran before it."""
        return Owner(work.tenant, work.sampler) if work.tenant and self._cache.reuse and self._settings.mixing else None

    def _admit(self) -> None:
        """Without mixing a request waits for all the room that it could use, so that no other can pause its samples."""
        for generation in (each for each in self._generations if each not in self._schedule_of):
            schedule = self._shared[generation.replica]
            if not self._settings.mixing:
                blocks = min(self._cache.most_blocks(generation), self._capacity)
                schedule = self._new_schedule(generation.replica, blocks)
                if schedule.capacity + sum(each.capacity for each in self._schedule_of.values()) > self._capacity:
                    return
            schedule.generations.append(generation)
            self._schedule_of[generation] = schedule

    def _loaded(
        self, generations: Sequence[Generation], group: Mapping[int, AdapterState | PissaError | None]
    ) -> dict[Generation, AdapterState | None]:
        """Those whose adapter could not be loaded end here."""
        adapters = {}
        for index, adapter in group.items():
            if isinstance(adapter, PissaError):
                generations[index].error = adapter
                self._release(generations[index])
            else:
                adapters[generations[index]] = adapter
        return adapters

    def _advance(self, adapters: Mapping[Generation, AdapterState | None], steps: int) -> None:
        owners = {adapter: number for number, adapter in enumerate(dict.fromkeys(adapters.values()))}
        adapt = adapt_with([adapter.operands() if adapter else () for adapter in owners], reused=True)
        owner_of = {generation: owners[adapter] for generation, adapter in adapters.items()}
        stepper = Stepper(self._stage, self._cache, Owners(owner_of, len(owners), adapt))
        generations = list(adapters)
        for generation in (each for each, adapter in adapters.items() if adapter is None or adapter.frozen):
            generation.owner = self._owner(generation.work)
        for _ in range(steps):
            for schedule in dict.fromkeys(self._schedule_of[generation] for generation in generations):
                schedule.start()
            filled = self._prefill(stepper, generations)
            generations = [generation for generation in generations if self._release(generation)]
            for generation in generations:
                self._schedule_of[generation].grow(generation)
            if rows := [(each, sample) for each in generations if not each.fresh for sample in each.running]:
                stepper.decode(rows)
            elif not filled:
                return
            generations = [generation for generation in generations if self._release(generation)]

    def _prefill(self, stepper: Stepper, generations: Sequence[Generation]) -> bool:
        """One piece of each unfinished prompt, and all that resuming samples need. Whether there was any."""
        if self._cache.reuse:
            self._cache.reuse.begin(g for g in generations if g.fresh and g.running and not g.prompt.cached)
        fills: list[Fill] = []
        for generation in generations:
            if (running := generation.running) and generation.prompt.cached < len(generation.request.prompt):
                fills.append((generation, None))
            fills += [(generation, sample) for sample in running if sample.held.cached < len(sample.tokens) - 1]
        sizes = [len(fill_tokens(each)) for each in fills]
        beginning = [index for index, (generation, _) in enumerate(fills) if not generation.piece.start]
        continued = [index for index, (generation, _) in enumerate(fills) if generation.piece.start]
        for kind in (beginning, continued):
            for indices in fill(kind, sizes, self._settings.micro_batch_tokens):
                stepper.prefill([fills[index] for index in indices])
        return bool(fills)

    def _release(self, generation: Generation) -> bool:
        """Free what it no longer needs. Whether it goes on."""
        self._schedule_of[generation].release(generation)
        if not generation.unfinished:
            del self._schedule_of[generation]
        return generation in self._schedule_of
