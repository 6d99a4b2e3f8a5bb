"""Attention with grouped queries, on one rank's heads."""

from collections.abc import Mapping

from torch import Tensor, nn

from pissa_serve.actors.models.batch import Batch, Scoring
from pissa_serve.actors.models.description.mixers import Attention, Rotary
from pissa_serve.actors.models.megatron.parts import Parts
from pissa_serve.actors.models.megatron.regroup import Regroup
from pissa_serve.actors.models.megatron.weights import rows_of
from pissa_serve.actors.models.rope import Rotation


class SelfAttention(nn.Module):
    def __init__(self, attention: Attention, layer: int, parts: Parts) -> None:
        super().__init__()
        self._attention, self._layer = attention, layer
        self.qkv, self.output = parts.linear("qkv_proj" if attention.fused else "q_proj"), parts.linear("o_proj")
        self._regroup = Regroup(self.qkv.site, lambda rank: _wanted(attention, parts, rank), parts.groups)
        self._sizes = [len(features) for _, features in _wanted(attention, parts, parts.groups.place.tp)]
        self._heads = parts.share(attention.heads)
        if attention.qk_norm:
            sizes = self._sizes if attention.qk_norm == "all heads" else [attention.head_size] * 2
            self.query_norm, self.key_norm = parts.norm("q_norm", sizes[0]), parts.norm("k_norm", sizes[1])
        self.sinks = None
        if attention.sinks:
            self.sinks = parts.vector("sinks", len(self._heads), regions=[rows_of(self._heads)], wide=True)

    def forward(self, rows: Tensor, batch: Batch, rotations: Mapping[Rotary, Rotation]) -> Tensor:
        attention, size = self._attention, self._attention.head_size
        query, key, value = self._regroup(self.qkv(rows, batch)).split(self._sizes, 1)
        if attention.qk_norm == "all heads":
            query = self.query_norm(query)[:, *rows_of(_features(self._heads, size))]
            key = self.key_norm(key)[:, *rows_of(_features(_kv_heads(attention, self._heads), size))]
        query = query.unflatten(1, (-1, attention.query_size))
        key, value = key.unflatten(1, (-1, size)), value.unflatten(1, (-1, size))
        if attention.gated:
            query, gate = query.chunk(2, 2)
        if attention.qk_norm == "each head":
            query, key = self.query_norm(query), self.key_norm(key)
        if attention.rotary:
            query, key = rotations[attention.rotary](query), rotations[attention.rotary](key)
        scoring = Scoring(attention.window, attention.scale, self.sinks)
        attended = batch.attention.attend(query, key, value, self._layer, scoring)
        if attention.gated:
            attended = attended * gate.sigmoid()
        output: Tensor = self.output(attended.flatten(1), batch)
        return output


def _wanted(attention: Attention, parts: Parts, rank: int) -> list[tuple[int, range]]:
    """A rank's queries, keys and values. A norm over all heads needs all queries and keys."""
    heads, size = parts.share(attention.heads, rank=rank), attention.head_size
    all_queries, all_keys = range(attention.heads * attention.query_size), range(attention.kv_heads * size)
    own_keys = _features(_kv_heads(attention, heads), size)
    if attention.qk_norm == "all heads":
        runs = all_queries, all_keys, own_keys
    else:
        runs = _features(heads, attention.query_size), own_keys, own_keys
    if not attention.fused:
        return list(enumerate(runs))
    starts = 0, len(all_queries), len(all_queries) + len(all_keys)
    return [(0, range(start + run.start, start + run.stop)) for start, run in zip(starts, runs, strict=True)]


def _kv_heads(attention: Attention, heads: range) -> range:
    """Those that these query heads read."""
    sharing = attention.heads // attention.kv_heads
    return range(heads[0] // sharing, heads[-1] // sharing + 1)


def _features(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)
