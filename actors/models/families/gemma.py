"""Gemma 3."""

import functools
from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size, attention_biases
from pissa_serve.actors.models.description.decoder import Decoder, Multipliers, Norm, NormNames
from pissa_serve.actors.models.description.feed_forward import Mlp
from pissa_serve.actors.models.description.mixers import Attention, Rotary


class Gemma3(DecoderConfig):
    norms: ClassVar[NormNames] = NormNames(
        "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    )

    # The published files leave out even sizes, where they equal the default.
    vocab_size: Size = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Count = 6
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    rope_parameters: dict[str, dict[str, object] | None] | None = None
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = None

    def attention(self, layer: int) -> Attention:
        by_default = (layer + 1) % self.sliding_window_pattern != 0
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else by_default
        attention = replace(
            super().attention(layer),
            scale=self.query_pre_attn_scalar**-0.5,
            biased=attention_biases(self.attention_bias),
            qk_norm="each head",
        )
        return replace(attention, window=self.sliding_window, rotary=self.sliding_rotary) if slides else attention

    def feed_forward(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size, "gelu_tanh")

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, zero_centred=True, wide=True)

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers(embedding=self.hidden_size**0.5, rounds_embedding=True)

    @functools.cached_property
    def rotary(self) -> Rotary:
        given = (self.rope_parameters or {}).get("full_attention") or {"rope_type": "default"}
        return self._rotary_of(given | (self.rope_scaling or {}), self.rope_theta)

    @functools.cached_property
    def sliding_rotary(self) -> Rotary:
        return self._rotary_of((self.rope_parameters or {}).get("sliding_attention") or {}, self.rope_local_base_freq)

    @property
    def runs_on_megatron(self) -> bool:
        unusual = self.final_logit_softcapping or self.attn_logit_softcapping or self.use_bidirectional_attention
        rotaries = self._can_run(self.rotary) and self._can_run(self.sliding_rotary)
        return self.hidden_activation == "gelu_pytorch_tanh" and rotaries and not unusual


class Gemma3WithTower(Gemma3):
    """transformers builds the whole model, with the decoder one level further down."""

    def describe(self) -> Decoder:
        return replace(super().describe(), path="model.language_model")
