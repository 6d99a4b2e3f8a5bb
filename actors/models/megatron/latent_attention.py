"""Latent attention, on one rank's heads."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pissa_serve.actors.models.batch import Batch, Scoring
from pissa_serve.actors.models.description.mixers import LatentAttention, Rotary
from pissa_serve.actors.models.megatron.parts import Parts
from pissa_serve.actors.models.megatron.regroup import Regroup
from pissa_serve.actors.models.rope import Rotation


class LatentSelfAttention(nn.Module):
    """The ranks each compute a part of the latents, and then all have them whole."""

    def __init__(self, attention: LatentAttention, layer: int, parts: Parts) -> None:
        super().__init__()
        self._attention, self._layer = attention, layer

        def wanted(rank: int) -> list[tuple[int, range]]:
            own_queries = parts.share(attention.heads, attention.key_size, rank)
            queries = range(attention.query_latent) if attention.query_latent else own_queries
            return [(0, queries), (1, range(attention.kv_latent + attention.rotary.features))]

        self.first = parts.linear("q_a_proj" if attention.query_latent else "q_proj")
        self._regroup = Regroup(self.first.site, wanted, parts.groups)
        self._sizes = [len(wanted(0)[0][1]), attention.kv_latent, attention.rotary.features]
        if attention.query_latent:
            self.query_norm = parts.norm("q_a_layernorm", attention.query_latent, attention.norm_eps)
            self.expand_queries = parts.linear("q_b_proj")
        self.kv_norm = parts.norm("kv_a_layernorm", attention.kv_latent, attention.norm_eps)
        self.expand_kv, self.output = parts.linear("kv_b_proj"), parts.linear("o_proj")

    def forward(self, rows: Tensor, batch: Batch, rotations: Mapping[Rotary, Rotation]) -> Tensor:
        attention, plain = self._attention, self._attention.plain_size

        def rotate(heads: Tensor) -> Tensor:
            if attention.interleaved:
                heads = heads.unflatten(2, (-1, 2)).mT.flatten(2)
            return rotations[attention.rotary](heads)

        query, latent, shared_key = self._regroup(self.first(rows, batch)).split(self._sizes, 1)
        if attention.query_latent:
            query = self.expand_queries(self.query_norm(query), batch)
        query, turned = query.unflatten(1, (-1, attention.key_size)).split([plain, attention.rotary.features], 2)
        expanded = self.expand_kv(self.kv_norm(latent), batch).unflatten(1, (-1, plain + attention.value_size))
        key, value = expanded.split([plain, attention.value_size], 2)
        query = torch.cat((query, rotate(turned)), 2)
        key = torch.cat((key, rotate(shared_key[:, None]).expand_as(turned)), 2)
        # The kernels have one head size. Zeros change neither a score nor a value.
        size = max(attention.key_size, attention.value_size)
        query, key, value = (_padded(heads, size) for heads in (query, key, value))
        attended = batch.attention.attend(query, key, value, self._layer, Scoring(None, attention.scale))
        output: Tensor = self.output(attended[:, :, : attention.value_size].flatten(1).contiguous(), batch)
        return output


def _padded(heads: Tensor, size: int) -> Tensor:
    return heads if heads.shape[2] == size else F.pad(heads, (0, size - heads.shape[2]))
