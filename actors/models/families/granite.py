"""Granite, dense and MoE: Llama with four constant factors."""

from dataclasses import replace

from pydantic import PositiveFloat

from pissa_serve.actors.models.decoder_config import Count
from pissa_serve.actors.models.description.decoder import Multipliers
from pissa_serve.actors.models.description.feed_forward import Experts
from pissa_serve.actors.models.description.mixers import Attention
from pissa_serve.actors.models.families.llama import Llama


class Granite(Llama):
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.attention_multiplier)

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling)


class GraniteMoe(Granite):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    @property
    def experts(self) -> Experts:
        return Experts(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size, name="block_sparse_moe"
        )
