"""The cache of a Megatron stage: blocks of one arena, which samples take as they grow."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from pissa_serve.actors.kernels.pages import blocks_for
from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.models.pipeline import run_forward
from pissa_serve.actors.sampling.arena import Arena, state_blocks
from pissa_serve.actors.sampling.batches import Batches, Fill, Row
from pissa_serve.actors.sampling.cache import Owners, ReadyPass
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.reuse import Reuse
from pissa_serve.actors.sampling.schedule import Blocks, Schedule

KEPT_SHARE_ON_CPUS = 0.25
"""A CPU's memory is not the rank's own. Prefixes get so much of the cache, and an idle rank at most twice that."""


class PagedCache:
    def __init__(self, stage: Stage, cache_tokens: int) -> None:
        self._stage, self._state_blocks = stage, state_blocks(stage)
        # A prompt and a sample each have a state, and end in a block that is partly empty.
        self.capacity = blocks_for(cache_tokens) + 1 + 2 * self._state_blocks
        self._arena = Arena(stage, self.capacity + 1)
        self._most_kept = self.capacity if self._arena.fixed else int(KEPT_SHARE_ON_CPUS * self.capacity)
        self._blocks: list[Blocks] = []
        # A recurrent state exists only for a sequence's end, and the delta rule's passes start from none.
        self.reuse = None if self._state_blocks else Reuse(stage.groups, self._arena, self._blocks)

    def reset(self) -> None:
        kept = any(blocks.prefixes.blocks for blocks in self._blocks)
        if kept and all(blocks.ever_used <= 2 * self._most_kept + 1 for blocks in self._blocks):
            return
        replicas = range(self._stage.groups.dp.size())
        self._blocks[:] = [Blocks(self._state_blocks, self.capacity, self._most_kept) for _ in replicas]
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
        visited: dict[int, Tensor] = {}
        batch = replace(batch, visited=visited)

        def run() -> Tensor | None:
            outputs: list[Tensor] = []
            run_forward(self._stage, [batch], lambda _, hidden: outputs.append(hidden))
            return outputs[0] if outputs else None

        return ReadyPass(batch.owners, run, visited)
