"""The gated delta net, on one rank's heads."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pissa_serve.actors.kernels.delta_rule import DeltaTokens
from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.description.mixers import DeltaNet, Rotary
from pissa_serve.actors.models.megatron.parts import Parts
from pissa_serve.actors.models.megatron.regroup import Regroup
from pissa_serve.actors.models.megatron.weights import rows_of
from pissa_serve.actors.models.rope import Rotation


class GatedDeltaNet(nn.Module):
    def __init__(self, net: DeltaNet, layer: int, parts: Parts) -> None:
        super().__init__()
        self._net, self._layer = net, layer
        self.first, self.output = (
            parts.linear("in_proj_qkvz" if net.grouped else "in_proj_qkv"),
            parts.linear("out_proj"),
        )
        self._regroup = Regroup(self.first.site, lambda rank: _wanted(net, parts, rank), parts.groups)
        channels, heads = _channels(net, parts, parts.groups.place.tp), parts.share(net.value_heads)
        self._channels, self._heads = [len(each) for each in channels], len(heads)
        regions = [(*rows_of(each), 0) for each in channels]
        self.taps = parts.vector("conv1d.weight", sum(self._channels), net.taps, regions=regions, wide=True)
        self.log_rates, self.step_bias = (
            parts.vector(name, len(heads), regions=[rows_of(heads)], wide=True) for name in ("A_log", "dt_bias")
        )
        self.norm = parts.plain_norm("norm", net.value_size)

    def forward(self, rows: Tensor, batch: Batch, _rotations: Mapping[Rotary, Rotation]) -> Tensor:
        net, context = self._net, batch.attention
        channels, gate, strength, step = self._split(self._regroup(self.first(rows, batch)))
        query, key, value = F.silu(context.convolve(channels, self.taps.T, self._layer)).split(self._channels, 1)
        sharing = net.value_heads // net.key_heads
        query, key = (each.unflatten(1, (-1, 1, net.key_size)).expand(-1, -1, sharing, -1) for each in (query, key))
        decay = -self.log_rates.exp() * F.softplus(step.float() + self.step_bias)
        value = value.unflatten(1, (-1, net.value_size))
        tokens = DeltaTokens(query.flatten(1, 2), key.flatten(1, 2), value, decay, strength.sigmoid())
        read = self.norm(context.delta_rule(tokens, self._layer)).flatten(1)
        output: Tensor = self.output((read * F.silu(gate.float())).to(rows.dtype), batch)
        return output

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The convolution's channels, the output's gate, and each value head's strength and step."""
        net, values = self._net, self._channels[2]
        if not self._net.grouped:
            channels, gate, strength, step = features.split([sum(self._channels), values, self._heads, self._heads], 1)
            return channels, gate, strength, step
        key_heads = self._channels[0] // net.key_size
        wide, narrow = features.split([sum(self._channels) + values, 2 * self._heads], 1)
        sizes = [net.key_size, net.key_size, values // key_heads, values // key_heads]
        *pieces, gate = (each.flatten(1) for each in wide.unflatten(1, (key_heads, -1)).split(sizes, 2))
        strength, step = (each.flatten(1) for each in narrow.unflatten(1, (key_heads, -1)).chunk(2, 2))
        return torch.cat(pieces, 1), gate, strength, step


def _channels(net: DeltaNet, parts: Parts, rank: int) -> list[range]:
    """A rank's queries, keys and values among all the convolution's channels."""
    keys, values = parts.share(net.key_heads, net.key_size, rank), parts.share(net.value_heads, net.value_size, rank)
    all_keys = net.key_heads * net.key_size
    runs = (0, keys), (all_keys, keys), (2 * all_keys, values)
    return [range(start + run.start, start + run.stop) for start, run in runs]


def _wanted(net: DeltaNet, parts: Parts, rank: int) -> list[tuple[int, range]]:
    heads = parts.share(net.value_heads, rank=rank)
    if net.grouped:
        features = net.channels + net.value_heads * net.value_size
        return [(0, parts.share(features, rank=rank)), (1, parts.share(net.value_heads, 2, rank))]
    gates = parts.share(net.value_heads, net.value_size, rank)
    return [*((0, run) for run in _channels(net, parts, rank)), (1, gates), (2, heads), (3, heads)]
