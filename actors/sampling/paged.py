"""The cache of a Megatron stage: blocks of one arena, which samples take as they grow."""

from collections.abc import Sequence

from torch import Tensor

from pissa_serve.actors.kernels.pages import blocks_for
from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.models.pipeline import run_forward
from pissa_serve.actors.sampling.arena import Arena, state_blocks
from pissa_serve.actors.sampling.batches import Batches, Fill, Row
from pissa_serve.actors.sampling.cache import Owners, ReadyPass
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.schedule import Blocks, Schedule


class PagedCache:
    def __init__(self, stage: Stage, cache_tokens: int) -> None:
        self._stage, self._state_blocks = stage, state_blocks(stage)
        # A prompt and a sample each have a state, and end in a block that is partly empty.
        self.capacity = blocks_for(cache_tokens) + 1 + 2 * self._state_blocks
        self._arena = Arena(stage, self.capacity + 1)

    def reset(self) -> None:
        self._blocks = [Blocks(self._state_blocks) for _ in range(self._stage.groups.dp.size())]
        self._arena.idle()

    def new_schedule(self, replica: int, capacity: int, max_rows: int) -> Schedule:
        return Schedule(self._blocks[replica], capacity, max_rows)

    def most_blocks(self, generation: Generation) -> int:
        return generation.most_blocks + (1 + len(generation.samples)) * self._state_blocks

    def prefill(self, fills: Sequence[Fill], owners: Owners) -> ReadyPass:
        return self._ready(self._batches(owners).prefill(fills))

    def decode(self, rows: Sequence[Row], owners: Owners) -> ReadyPass:
        return self._ready(self._batches(owners).decode(rows))

    def _batches(self, owners: Owners) -> Batches:
        groups = self._stage.groups
        self._arena.hold(self._blocks[groups.place.dp].ever_used)
        return Batches(groups, self._arena, owners.numbers, owners.count, owners.adapt)

    def _ready(self, batch: Batch) -> ReadyPass:
        def run() -> Tensor | None:
            outputs: list[Tensor] = []
            run_forward(self._stage, [batch], lambda _, hidden: outputs.append(hidden))
            return outputs[0] if outputs else None

        return ReadyPass(batch.owners, run)
