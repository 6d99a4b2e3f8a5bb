"""Mistral and Mixtral."""

from dataclasses import replace

from pydantic import AliasChoices, Field

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size
from pissa_serve.actors.models.description.feed_forward import Experts
from pissa_serve.actors.models.description.mixers import Attention


class Mistral(DecoderConfig):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: int = 131072
    sliding_window: Size | None = 4096

    def attention(self, layer: int) -> Attention:
        # Ministral checkpoints call themselves Mistral and name each layer's kind.
        full = self.layer_types and self.layer_types[layer] == "full_attention"
        return replace(super().attention(layer), window=None if full else self.sliding_window)


class Mixtral(Mistral):
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: Size | None = None
    num_local_experts: Count = Field(8, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Count = 2

    @property
    def experts(self) -> Experts:
        return Experts(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
