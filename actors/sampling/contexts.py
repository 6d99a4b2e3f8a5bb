"""How the tokens of the sampler's passes see earlier ones, and what they leave in the cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.kernels.attention import attend_paged
from pissa_serve.actors.kernels.continued_attention import attend_continued
from pissa_serve.actors.kernels.convolution import last_rows
from pissa_serve.actors.kernels.delta_rule import DeltaTokens, delta_rule_and_states, delta_step_
from pissa_serve.actors.kernels.pages import Pages
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import PackedAttention, Scoring
from pissa_serve.actors.sampling.arena import Arena


@dataclass(frozen=True)
class Prefill:
    """An ordinary packed pass that also fills the cache."""

    arena: Arena
    slots: Tensor
    """For each token."""
    states: Tensor
    """For each sequence."""
    packed: PackedAttention

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scoring: Scoring) -> Tensor:
        self.arena.write(layer, self.slots, key, value)
        return self.packed.attend(query, key, value, layer, scoring)

    def convolve(self, rows: Tensor, taps: Tensor, layer: int) -> Tensor:
        last = last_rows(rows, len(taps) - 1, self.packed.sequences.ends, self.packed.positions)
        self.arena.states[layer][0].index_copy_(0, self.states, last)
        return self.packed.convolve(rows, taps, layer)

    def delta_rule(self, tokens: DeltaTokens, layer: int) -> Tensor:
        output, matrices = delta_rule_and_states(tokens, self.packed.chunks)
        self.arena.states[layer][1].index_copy_(0, self.states, matrices)
        return output


@dataclass(frozen=True)
class ContinuedPrefill(Prefill):
    """Pieces of prompts whose earlier tokens are in the cache. Not for a model with recurrent states."""

    seen: Tensor
    """The slots of each prompt up to its piece's end."""
    prompts: RowGroups
    """Groups those."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scoring: Scoring) -> Tensor:
        keys, values = (each.index_select(0, self.seen) for each in self.arena.write(layer, self.slots, key, value))
        return attend_continued(query, keys, values, self.packed.sequences, self.prompts, *scoring)


@dataclass(frozen=True)
class Decode:
    """One new token for each row."""

    arena: Arena
    slots: Tensor
    pages: Pages
    earlier_states: Tensor
    """A sample's first step starts from its prompt's state."""
    states: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scoring: Scoring) -> Tensor:
        keys, values = self.arena.write(layer, self.slots, key, value)
        return attend_paged(query, keys, values, self.pages, *scoring)

    def convolve(self, rows: Tensor, taps: Tensor, layer: int) -> Tensor:
        kept = self.arena.states[layer][0]
        seen = torch.cat((kept.index_select(0, self.earlier_states), rows[:, None]), 1)
        kept.index_copy_(0, self.states, seen[:, 1:])
        return (seen * taps).sum(1).to(rows.dtype)

    def delta_rule(self, tokens: DeltaTokens, layer: int) -> Tensor:
        kept = self.arena.states[layer][1]
        matrices = kept.index_select(0, self.earlier_states)
        output = delta_step_(tokens, matrices)
        kept.index_copy_(0, self.states, matrices)
        return output
