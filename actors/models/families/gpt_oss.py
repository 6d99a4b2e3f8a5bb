"""gpt-oss."""

import functools
from dataclasses import replace

from pydantic import AliasChoices, Field

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size, attention_biases
from pissa_serve.actors.models.description.decoder import Norm
from pissa_serve.actors.models.description.feed_forward import ClampedGate, Experts
from pissa_serve.actors.models.description.mixers import Attention, Rotary

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(DecoderConfig):
    num_key_value_heads: Count | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_local_experts: Count = Field(128, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Count = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def attention(self, layer: int) -> Attention:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0
        window, biased = self.sliding_window if slides else None, attention_biases(self.attention_bias)
        return replace(super().attention(layer), window=window, biased=biased, sinks=True)

    @property
    def experts(self) -> Experts:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return Experts(*sizes, clamped=ClampedGate(self.swiglu_alpha, self.swiglu_limit), interleaved=True, biases=True)

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, wide=True)

    @functools.cached_property
    def rotary(self) -> Rotary:
        return self._rotary_of(self.rope_scaling or self.rope_parameters or _DEFAULT_ROPE, self.rope_theta)
