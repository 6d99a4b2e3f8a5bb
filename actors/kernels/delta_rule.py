"""The gated delta rule, over sequences laid end to end and for one token at a time.

Each head keeps a matrix S [key size, value size], which is zero where a sequence starts. A token shrinks it by
exp(decay), adds key ⊗ strength·(value − Sᵀ key), and reads Sᵀ query. Within a chunk of tokens those corrections solve
one triangular system, so only the step from chunk to chunk is sequential. No chunk spans two sequences, so a NaN in one
cannot reach another.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.kernels.scan import states_before

CHUNK_TOKENS = 64
MAX_PADDING = 1.5
"""A short sequence takes a whole chunk. Where that would cost more than so many times the memory, heads take turns."""
FEW_STATE_ELEMENTS = 2**25
"""Up to so many in all chunks' states, they never do."""


class DeltaTokens(NamedTuple):
    query: Tensor
    """[tokens, heads, key size], like `key`. Both are brought to length one here."""
    key: Tensor
    value: Tensor
    """[tokens, heads, value size]"""
    decay: Tensor
    """fp32 [tokens, heads], at most zero."""
    strength: Tensor
    """[tokens, heads], from zero to one."""


class Chunks:
    """Where the rows of some sequences lie once each sequence is padded to whole chunks. The device is not read."""

    def __init__(self, sequences: RowGroups, positions: Tensor) -> None:
        counts, most = (sequences.sizes + (CHUNK_TOKENS - 1)) // CHUNK_TOKENS, len(sequences.ends)
        self.count = (sequences.rows + most * (CHUNK_TOKENS - 1)) // CHUNK_TOKENS
        """As many as any lengths could need."""
        self.sequences = RowGroups(counts.cumsum(0, dtype=torch.int32), most, self.count)
        first_chunks = (self.sequences.ends - counts).index_select(0, sequences.row_owners)
        self._places = torch.add(positions, first_chunks, alpha=CHUNK_TOKENS)

    def spread(self, rows: Tensor) -> Tensor:
        """[tokens, heads, n] gives [chunks, heads, chunk's tokens, n], with zeros for padding."""
        padded = rows.new_zeros(self.count * CHUNK_TOKENS, *rows.shape[1:]).index_copy(0, self._places, rows)
        return padded.view(self.count, CHUNK_TOKENS, *rows.shape[1:]).transpose(1, 2).contiguous()

    def collect(self, chunks: Tensor) -> Tensor:
        return chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._places)


def delta_rule(tokens: DeltaTokens, chunks: Chunks) -> Tensor:
    """[tokens, heads, value size]. Only the inputs are kept for the backward pass."""

    def outputs(*some_heads: Tensor) -> Tensor:
        return _in_chunks(DeltaTokens(*some_heads), chunks, False)[0]

    turns = _turns(tokens, chunks)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tokens):
        return _joined([checkpoint(outputs, *turn, use_reentrant=True, preserve_rng_state=False) for turn in turns])
    return _joined([outputs(*turn) for turn in turns])


def delta_rule_and_states(tokens: DeltaTokens, chunks: Chunks) -> tuple[Tensor, Tensor]:
    """Also each sequence's last state: fp32 [sequences, heads, key size, value size]."""
    outputs, states = zip(*(_in_chunks(turn, chunks, True) for turn in _turns(tokens, chunks)), strict=True)
    return _joined(list(outputs)), _joined(list(states))


def delta_step_(tokens: DeltaTokens, states: Tensor) -> Tensor:
    """Advance each of `states` [rows, heads, key size, value size] by its row's token."""
    query, key = _unit_vectors(tokens)
    states.mul_(tokens.decay.exp()[:, :, None, None])
    correction = (tokens.value[:, :, None] - key[:, :, None] @ states) * tokens.strength[:, :, None, None]
    states.addcmul_(key[..., None], correction)
    return (query[:, :, None] @ states).squeeze(2).to(tokens.value.dtype)


def _in_chunks(tokens: DeltaTokens, chunks: Chunks, last_states: bool) -> tuple[Tensor, Tensor]:
    columns = *_unit_vectors(tokens), tokens.value, tokens.decay[..., None], tokens.strength[..., None]
    in_chunks = chunks.spread(torch.cat([each.float() for each in columns], 2))
    query, key, value, decay, strength = in_chunks.split([each.shape[2] for each in columns], 3)
    decayed = decay.cumsum(2)
    since_start = decayed.exp()
    # How much of what token j wrote is left at token i. Above the diagonal the exponent would overflow.
    left = (decayed - decayed.mT).tril().exp().tril()
    # A chunk that finds the state S makes the corrections `written − erased · S`.
    overlaps = strength * left * (key @ key.mT)
    wanted = strength * torch.cat((value, since_start * key), 3)
    solved = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    written, erased = solved.split([value.shape[3], key.shape[3]], 3)
    keys_at_end = (key * left[:, :, -1, :, None]).mT
    identity = torch.eye(key.shape[3], device=key.device)
    transitions, increments = since_start[:, :, -1:] * identity - keys_at_end @ erased, keys_at_end @ written
    states = states_before(transitions, increments, chunks.sequences)
    output = (since_start * query) @ states + (left * (query @ key.mT)) @ (written - erased @ states)
    if last_states:
        last = chunks.sequences.ends - 1
        states = transitions.index_select(0, last) @ states.index_select(0, last) + increments.index_select(0, last)
    return chunks.collect(output).to(tokens.value.dtype), states


def _unit_vectors(tokens: DeltaTokens) -> tuple[Tensor, Tensor]:
    """In fp32. The query is also divided by the root of its size, as in attention."""
    both = torch.stack((tokens.query, tokens.key)).float()
    query, key = (both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()).unbind()
    return query * query.shape[2] ** -0.5, key


def _turns(tokens: DeltaTokens, chunks: Chunks) -> list[DeltaTokens]:
    rows, all_heads, value_size = tokens.value.shape
    states = max(MAX_PADDING * all_heads * rows / CHUNK_TOKENS, FEW_STATE_ELEMENTS / (tokens.key.shape[2] * value_size))
    heads = max(1, int(states / chunks.count))
    if heads >= all_heads:
        return [tokens]
    return [DeltaTokens(*turn) for turn in zip(*(each.split(heads, 1) for each in tokens), strict=True)]


def _joined(turns: list[Tensor]) -> Tensor:
    return turns[0] if len(turns) == 1 else torch.cat(turns, 1)
