"""The inputs of the sampler's two passes, for one replica."""

import dataclasses
import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, Pages, padded_rows, slots_of
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt, Batch, PackedAttention, pack, rows_by_owner
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.sampling.arena import Arena
from pissa_serve.actors.sampling.contexts import ContinuedPrefill, Decode, Prefill
from pissa_serve.actors.sampling.generation import Continuation, Generation
from pissa_serve.actors.sampling.schedule import SCRATCH_BLOCK, SCRATCH_STATE

Row = tuple[Generation, Continuation]
Fill = tuple[Generation, Continuation | None]
"""The next piece of a prompt to compute, or a whole prompt with a sample that is resuming."""

_SCRATCH_SLOT = SCRATCH_BLOCK * BLOCK_TOKENS


def fill_tokens(fill: Fill) -> list[int]:
    """A sample's newest token is left to the next decoding step."""
    generation, sample = fill
    piece = generation.piece
    return generation.request.prompt[piece.start : piece.stop] + (sample.tokens[:-1] if sample else [])


@dataclass(frozen=True)
class Batches:
    """For some generations whose adapters are on the device. Lists of them must be sorted by owner."""

    groups: Groups
    arena: Arena
    owner_of: Mapping[Generation, int]
    owners: int
    adapt: Adapt | None

    def prefill(self, fills: Sequence[Fill]) -> Batch:
        """Either all of them begin at their prompt's first token, or none does."""
        sequences = [(self.owner_of[fill[0]], fill_tokens(fill)) for fill in fills]
        multiple, device = self.groups.tp.size(), self.groups.device
        batch = pack(sequences, owners=self.owners, multiple=multiple, device=device, adapt=self.adapt)
        slots = [slot for fill in fills for slot in _fill_slots(fill)]
        padding = [_SCRATCH_SLOT] * (len(batch.tokens) - len(slots))
        slots += padding
        packed = batch.attention
        assert isinstance(packed, PackedAttention)
        states = [(sample.held if sample else generation.prompt).state for generation, sample in fills]
        states += [SCRATCH_STATE] * (len(packed.sequences.ends) - len(states))
        self.arena.hold_states(max(states) + 1)
        places = self.put(slots + states).split([len(slots), len(states)])
        if not any(generation.piece.start for generation, _ in fills):
            return dataclasses.replace(batch, attention=Prefill(self.arena, places[0], places[1], packed))
        seen = [slots_of(generation.prompt.blocks, generation.piece.stop) for generation, _ in fills]
        seen += [padding] if padding else []
        prompts, all_seen = RowGroups.of_sizes(map(len, seen), device), self.put(list(itertools.chain(*seen)))
        context = ContinuedPrefill(self.arena, places[0], places[1], packed, all_seen, prompts)
        positions = [position for generation, _ in fills for position in generation.piece] + [0] * len(padding)
        return dataclasses.replace(batch, positions=self.put(positions), attention=context)

    def decode(self, rows: Sequence[Row]) -> Batch:
        """On a GPU, every tensor's shape depends only on the padded number of rows and on the number of owners."""
        device = self.groups.device
        size = padded_rows(len(rows)) if device.type == "cuda" else max(1, len(rows))
        padding = size + -size % self.groups.tp.size() - len(rows)
        blocks, prompt_starts = array("i", [SCRATCH_BLOCK]), {}
        inputs, spans = [], []
        for generation, sample in rows:
            if generation not in prompt_starts:
                prompt_starts[generation] = len(blocks)
                blocks += generation.prompt.blocks
            prompt, newest = len(generation.request.prompt), len(sample.tokens) - 1
            slot = sample.held.blocks[newest // BLOCK_TOKENS] * BLOCK_TOKENS + newest % BLOCK_TOKENS
            earlier = sample.held if newest else generation.prompt
            inputs.append((sample.tokens[-1], prompt + newest, slot, earlier.state, sample.held.state))
            spans.append((prompt_starts[generation], prompt, len(blocks), len(sample.tokens)))
            blocks += sample.held.blocks
        inputs += [(0, 0, _SCRATCH_SLOT, SCRATCH_STATE, SCRATCH_STATE)] * padding
        spans += [(0, 0, 0, 1)] * padding
        if device.type == "cuda":  # no block is listed twice, so the arena's size is always enough
            blocks.frombytes(bytes(blocks.itemsize * (self.arena.blocks - len(blocks))))

        self.arena.hold_states(max(state for *_, state in inputs) + 1)
        tokens, positions, slots, earlier_states, states = self.put(list(zip(*inputs, strict=True)))
        table = torch.frombuffer(blocks, dtype=torch.int32).to(device)
        pages = Pages(table, torch.tensor(spans, dtype=torch.int32).to(device))
        owned_by = [self.owner_of[generation] for generation, _ in rows]
        owned_by += [max(owned_by, default=0)] * padding
        owners = rows_by_owner(owned_by, [1] * len(owned_by), self.owners, device)
        return Batch(tokens, positions, Decode(self.arena, slots, pages, earlier_states, states), owners, self.adapt)

    def put(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.groups.device)


def _fill_slots(fill: Fill) -> list[int]:
    """A resuming sample computes its prompt again only to attend to it."""
    generation, sample = fill
    piece = generation.piece
    if sample is None:
        return slots_of(generation.prompt.blocks, piece.stop)[piece.start :]
    return [_SCRATCH_SLOT] * len(piece) + slots_of(sample.held.blocks, len(sample.tokens) - 1)
