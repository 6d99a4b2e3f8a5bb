"""Which samples hold blocks of the cache. No torch: every rank works this out alike, for all replicas."""

from array import array
from collections import Counter, deque
from collections.abc import Iterable

from pissa_serve.actors.kernels.pages import blocks_for
from pissa_serve.actors.sampling.generation import Continuation, Generation, Held
from pissa_serve.actors.sampling.prefixes import Owner, Prefix, Prefixes

SCRATCH_BLOCK = 0
"""Nobody holds it. Rows whose keys are not wanted, such as padding, are written there."""
SCRATCH_STATE = 0
HEADROOM_BLOCKS = 2
"""A sample starts only if each running one could still grow by so much, or it would soon be paused again."""


class _Numbers:
    """Hands out numbers from one, used ones first."""

    def __init__(self) -> None:
        self.ever_used = 1
        self._free: list[int] = []

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        self.ever_used += 1
        return self.ever_used - 1

    def give_back(self, numbers: Iterable[int]) -> None:
        self._free.extend(numbers)


class Blocks(_Numbers):
    """A replica's blocks and states. Whoever holds blocks has a state, and is charged `state_blocks` more for it."""

    def __init__(self, state_blocks: int = 0, capacity: int = 0, most_kept: int = 0) -> None:
        """Of its `capacity`, prefixes may lie in `most_kept` blocks. Those count as free, and are taken last."""
        super().__init__()
        self.state_blocks, self.states = state_blocks, _Numbers()
        self._capacity, self.prefixes = capacity, Prefixes(most_kept)

    def take(self) -> int:
        if not self._free and self.ever_used > self._capacity and self.prefixes.blocks:
            self.give_back(self.prefixes.drop_oldest())
        return super().take()


class Schedule:
    """Shares `capacity` blocks among generations. Samples take them as they grow, and a prompt's are held once.

    When none is left, the generation that holds most pauses its shortest sample, whose keys are computed again when it
    resumes. The oldest running generation keeps one sample going, so everything ends if one sample fits.
    """

    def __init__(self, blocks: Blocks, capacity: int, max_rows: int) -> None:
        """`max_rows` bounds the samples that run at once, and the tokens computed again before one step."""
        self._blocks, self.capacity, self._max_rows = blocks, capacity, max_rows
        self.generations: list[Generation] = []
        """The oldest first."""
        self._held: Counter[Generation] = Counter()
        self.free = capacity

    def start(self) -> None:
        """Give blocks to waiting samples. While the next in line does not fit, nobody passes it.

        Generations with nothing running come first, by age, and then whichever holds least.
        """
        refill = 0
        for generation in self.generations:
            if generation.unfinished and not generation.running:
                sample = generation.unfinished[0]
                if refill >= self._max_rows or not self._make_way(generation, sample):
                    return
                refill += self._run(generation, sample)
        waiting = {g: deque(s for s in g.unfinished if not s.held.blocks) for g in self.generations}
        rows, headroom = sum(len(g.running) for g in self.generations), self._headroom()
        while max(rows, refill) < self._max_rows and any(waiting.values()):
            generation = min((g for g in waiting if waiting[g]), key=self._held.__getitem__)
            sample = waiting[generation].popleft()
            if self._needed(generation, sample) + headroom > self.free:
                return
            refill += self._run(generation, sample)
            rows, headroom = rows + 1, headroom + _growth(generation, sample)

    def grow(self, generation: Generation) -> None:
        """Make room for the newest token of each of its running samples, pausing some if need be."""
        for sample in generation.running:
            while sample.held.blocks and len(sample.held.blocks) < blocks_for(len(sample.tokens)):
                if self.free:
                    self._extend(generation, sample.held, len(sample.tokens))
                elif not self._pause_one(above=0):
                    # Prompts without a running sample go first, and then the youngest.
                    holders = [each for each in reversed(self.generations) if self._held[each]]
                    self._pause_all(min(holders, key=lambda each: len(each.running)))

    def release(self, generation: Generation) -> None:
        """Take back the blocks of its samples that have ended, and its prompt's with the last."""
        if generation.owner and generation.prompt.cached and not generation.unfinished:
            self._keep(generation, generation.owner)
        for sample in generation.samples:
            if sample.held.blocks and (sample.done or generation.error):
                self._empty(generation, sample.held)
        if not generation.unfinished:
            self._empty(generation, generation.prompt)
            self.generations.remove(generation)
            del self._held[generation]

    def _keep(self, generation: Generation, owner: Owner) -> None:
        """Leave what has been computed of its prompt, and of one of the samples that ended last."""
        prompt, sample = generation.prompt, max(generation.samples, key=lambda sample: sample.held.cached)
        tokens = array("i", generation.request.prompt[: prompt.cached] + sample.tokens[: sample.held.cached])
        prefix = Prefix(owner, tokens, prompt.cached, prompt.blocks[:], sample.held.blocks[:])
        for held in (prompt, sample.held):
            self._empty(generation, held, kept=True)
        self._blocks.give_back(self._blocks.prefixes.keep(prefix))

    def _make_way(self, generation: Generation, sample: Continuation) -> bool:
        """Find room for its one sample at the cost of those who hold more, so that it need not wait for them to end."""
        needed = self._needed(generation, sample) + (0 if generation.fresh else self._headroom())
        while needed > self.free and self._pause_one(above=needed):
            pass
        # With nothing running that could make room, only the prompts of paused generations are in the way.
        while needed > self.free and not any(each.running for each in self.generations):
            self._pause_all(next(g for g in reversed(self.generations) if self._held[g] and g is not generation))
        return needed <= self.free

    def _headroom(self) -> int:
        return sum(_growth(generation, sample) for generation in self.generations for sample in generation.running)

    def _needed(self, generation: Generation, sample: Continuation) -> int:
        state = self._blocks.state_blocks
        prompt = 0 if generation.prompt.blocks else state + blocks_for(len(generation.request.prompt))
        return prompt + state + blocks_for(max(1, len(sample.tokens)))

    def _run(self, generation: Generation, sample: Continuation) -> int:
        """Gives about how many tokens must be computed again for it."""
        self._extend(generation, generation.prompt, len(generation.request.prompt))
        self._extend(generation, sample.held, max(1, len(sample.tokens)))
        return len(generation.request.prompt) + len(sample.tokens) if len(sample.tokens) > 1 else 0

    def _pause_one(self, above: int) -> bool:
        """Of a generation that holds more than so many blocks and keeps running without it. False if there is none."""
        for generation in sorted(self.generations, key=self._held.__getitem__, reverse=True):
            if self._held[generation] > above and len(running := generation.running) > 1:
                self._empty(generation, min(reversed(running), key=lambda sample: len(sample.tokens)).held)
                return True
        return False

    def _pause_all(self, generation: Generation) -> None:
        for held in (generation.prompt, *(sample.held for sample in generation.samples)):
            self._empty(generation, held)

    def _extend(self, generation: Generation, held: Held, tokens: int) -> None:
        charge = count = blocks_for(tokens) - len(held.blocks)
        if not held.blocks:
            held.state, charge = self._blocks.states.take(), count + self._blocks.state_blocks
        held.blocks.extend(self._blocks.take() for _ in range(count))
        self._held[generation] += charge
        self.free -= charge

    def _empty(self, generation: Generation, held: Held, kept: bool = False) -> None:
        if not held.blocks:
            return
        self._blocks.give_back(() if kept else held.blocks)
        self._blocks.states.give_back([held.state])
        charge = len(held.blocks) + self._blocks.state_blocks
        self._held[generation] -= charge
        self.free += charge
        del held.blocks[:]
        held.cached = 0


def _growth(generation: Generation, sample: Continuation) -> int:
    return min(HEADROOM_BLOCKS, blocks_for(generation.max_tokens) - len(sample.held.blocks))
