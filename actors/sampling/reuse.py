"""Begins prompts with the keys and values that earlier requests have left.

They are copied, which costs little beside computing them. So no block has two holders, and a prefix may end anywhere.
"""

from collections.abc import Iterable, Sequence

import torch

from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, slots_of
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.sampling.arena import Arena
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.prefixes import Owner
from pissa_serve.actors.sampling.schedule import Blocks

MIN_TOKENS = BLOCK_TOKENS


class Reuse:
    def __init__(self, groups: Groups, arena: Arena, replicas: Sequence[Blocks]) -> None:
        self._groups, self._arena, self._replicas = groups, arena, replicas

    def known(self, owner: Owner, prompt: Sequence[int]) -> list[int]:
        """How many of the prompt's first tokens each replica has."""
        return [blocks.prefixes.closest(owner, prompt)[1] for blocks in self._replicas]

    def begin(self, generations: Iterable[Generation]) -> None:
        """For prompts that have their blocks and nothing in them."""
        sources, targets, own = [], [], self._groups.place.dp
        for generation in generations:
            if generation.owner is None or not (wanted := generation.reusable):
                continue
            prefixes = self._replicas[generation.replica].prefixes
            prefix, count = prefixes.closest(generation.owner, wanted)
            generation.prompt.cached = generation.cached_tokens = count if count >= MIN_TOKENS else 0
            if prefix and generation.replica == own:
                sources += prefix.slots(generation.cached_tokens)
                targets += slots_of(generation.prompt.blocks, generation.cached_tokens)
        if sources:
            self._arena.hold(self._replicas[own].ever_used)
            self._arena.copy(*torch.tensor([sources, targets]).to(self._groups.device))

    def forget(self, sampler: str) -> None:
        for blocks in self._replicas:
            blocks.give_back(blocks.prefixes.drop_sampler(sampler))
