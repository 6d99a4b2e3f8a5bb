"""Which samples run, where each holds a cache of its own. No torch: every rank works this out alike."""

from collections import Counter, deque
from collections.abc import Callable

from pissa_serve.actors.sampling.generation import Continuation, Generation


class ReservingSchedule:
    """A sample starts once there is room for its full length, and is never paused.

    The blocks have no numbers. A running sample holds a single 0, as the mark that it runs.
    """

    def __init__(self, capacity: int, max_rows: int, blocks_of_sample: Callable[[Generation], int]) -> None:
        """`max_rows` bounds the samples that run at once, and the tokens computed again before one step."""
        self.capacity, self._max_rows, self._blocks_of_sample = capacity, max_rows, blocks_of_sample
        self.generations: list[Generation] = []
        """The oldest first."""
        self._running: Counter[Generation] = Counter()
        self._free = capacity

    def start(self) -> None:
        """Room goes to whichever generation holds least. While its sample does not fit, nobody passes it."""
        waiting = {g: deque(s for s in g.unfinished if not s.held.blocks) for g in self.generations}
        rows, refill = self._running.total(), 0
        while max(rows, refill) < self._max_rows and any(waiting.values()):
            generation = min((g for g in waiting if waiting[g]), key=lambda g: self._running[g] * self._needed(g))
            if self._needed(generation) > self._free:
                return
            self._hold(generation, waiting[generation].popleft())
            rows, refill = rows + 1, refill + (0 if generation.fresh else len(generation.request.prompt))

    def grow(self, generation: Generation) -> None:
        """Its samples have had all their room from the start."""

    def release(self, generation: Generation) -> None:
        for sample in generation.samples:
            if sample.held.blocks and (sample.done or generation.error):
                del sample.held.blocks[:]
                self._running[generation] -= 1
                self._free += self._needed(generation)
        if not generation.unfinished:
            self.generations.remove(generation)
            del self._running[generation]

    def _hold(self, generation: Generation, sample: Continuation) -> None:
        sample.held.blocks.append(0)
        self._running[generation] += 1
        self._free -= self._needed(generation)

    def _needed(self, generation: Generation) -> int:
        """One sample always fits, whatever its state takes."""
        return min(self._blocks_of_sample(generation), self.capacity)
