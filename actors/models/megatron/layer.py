"""The layer that we hand to Megatron's block, put together from its description."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import astuple
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.description.feed_forward import Mlp
from pissa_serve.actors.models.description.mixers import Attention, DeltaNet, LatentAttention, Rotary
from pissa_serve.actors.models.megatron.attention import SelfAttention
from pissa_serve.actors.models.megatron.delta_net import GatedDeltaNet
from pissa_serve.actors.models.megatron.latent_attention import LatentSelfAttention
from pissa_serve.actors.models.megatron.linears import gather_rows
from pissa_serve.actors.models.megatron.mixture import Mixture
from pissa_serve.actors.models.megatron.mlp import GatedMlp
from pissa_serve.actors.models.megatron.parts import Parts
from pissa_serve.actors.models.rope import Rotation

_MIXERS: dict[type, Any] = {Attention: SelfAttention, LatentAttention: LatentSelfAttention, DeltaNet: GatedDeltaNet}


class Pass(NamedTuple):
    """Travels through Megatron's block in the place of the attention mask."""

    batch: Batch
    rotations: Mapping[Rotary, Rotation]
    recompute: bool
    loaded: Callable[[Any], AbstractContextManager[None]]
    """While it is open, these bindings' parameters have their values."""


class DescribedLayer(nn.Module):
    """Between blocks, each tensor-parallel rank has its share of the tokens: [tokens, hidden]."""

    def __init__(self, number: int, parts: Parts) -> None:
        super().__init__()
        decoder = parts.architecture.decoder
        layer, block = decoder.layers[number], decoder.layers[number].feed_forward
        self.layer_number, self.bindings = number + 1, parts.bindings
        self._tp, self._multiplier = parts.groups.tp, decoder.multipliers.residual
        self.before_mixer, self.after_mixer, self.before_feed_forward, self.after_feed_forward = (
            parts.norm(name, decoder.hidden_size) if name else nn.Identity() for name in astuple(layer.norms)
        )
        self.mixer = _MIXERS[type(layer.mixer)](layer.mixer, number, parts.within(layer.mixer.name))
        within = parts.within(block.name)
        self.feed_forward = GatedMlp(block, within) if isinstance(block, Mlp) else Mixture(block, number, within)

    def forward(self, hidden_states: Tensor, attention_mask: Pass, **_: Any) -> tuple[Tensor, None]:
        if attention_mask.recompute and torch.is_grad_enabled():
            # The reentrant form repeats the whole layer at a fixed point, which keeps the ranks' collectives in step.
            options: dict[str, Any] = {"use_reentrant": True, "preserve_rng_state": False}
            return checkpoint(self._run, hidden_states, attention_mask, **options), None
        return self._run(hidden_states, attention_mask), None

    def _run(self, hidden: Tensor, current: Pass) -> Tensor:
        with current.loaded(self.bindings):
            mixed = self.mixer(gather_rows(self.before_mixer(hidden), self._tp), current.batch, current.rotations)
            hidden = torch.add(hidden, self.after_mixer(mixed), alpha=self._multiplier)
            fed = self.feed_forward(self.before_feed_forward(hidden), current.batch)
            return torch.add(hidden, self.after_feed_forward(fed), alpha=self._multiplier)
