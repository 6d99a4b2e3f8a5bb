"""OLMo 2: the norms come after the blocks."""

from dataclasses import replace
from typing import ClassVar

from pissa_serve.actors.models.decoder_config import DecoderConfig, attention_biases
from pissa_serve.actors.models.description.decoder import Norm, NormNames
from pissa_serve.actors.models.description.mixers import Attention


class Olmo2(DecoderConfig):
    norms: ClassVar[NormNames] = NormNames(None, "post_attention_layernorm", None, "post_feedforward_layernorm")

    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), biased=attention_biases(self.attention_bias), qk_norm="all heads")

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, wide=True)
