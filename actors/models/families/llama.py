"""Llama, and the many models that share its layout, such as SmolLM2."""

from dataclasses import replace

from pissa_serve.actors.models.decoder_config import DecoderConfig, attention_biases
from pissa_serve.actors.models.description.feed_forward import Experts, Mlp
from pissa_serve.actors.models.description.mixers import Attention


class Llama(DecoderConfig):
    max_position_embeddings: int = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), biased=attention_biases(self.attention_bias))

    def feed_forward(self, layer: int) -> Mlp | Experts:
        biased = frozenset(("gate_proj", "up_proj", "down_proj") if self.mlp_bias else ())
        return self.experts or Mlp(self.intermediate_size, biased=biased)
