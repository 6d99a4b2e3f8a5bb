"""Qwen3.5, dense and MoE, and Qwen3-Next: most layers are a gated delta net."""

from dataclasses import replace
from typing import ClassVar

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size, attention_biases
from pissa_serve.actors.models.description.decoder import Norm
from pissa_serve.actors.models.description.feed_forward import Experts
from pissa_serve.actors.models.description.mixers import Attention, DeltaNet, Mixer
from pissa_serve.actors.models.families.qwen_moe import QwenExperts, with_shared_expert


class Qwen35(DecoderConfig):
    partial_rotary: ClassVar[bool] = True
    grouped: ClassVar[bool] = False

    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32

    def mixer(self, layer: int) -> Mixer:
        by_default = (layer + 1) % self.full_attention_interval != 0
        recurrent = self.layer_types[layer] == "linear_attention" if self.layer_types else by_default
        if not recurrent:
            return self.attention(layer)
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise ValueError(f"{values} delta-net value heads cannot share {keys} key heads")
        sizes = self.linear_key_head_dim, self.linear_value_head_dim
        return DeltaNet(keys, values, *sizes, self.linear_conv_kernel_dim, self.grouped)

    def attention(self, layer: int) -> Attention:
        biased = attention_biases(self.attention_bias)
        return replace(super().attention(layer), biased=biased, qk_norm="each head", gated=True)

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, zero_centred=True, wide=True)


class Qwen3Next(Qwen35, QwenExperts):
    grouped: ClassVar[bool] = True

    num_key_value_heads: Count | None = 2
    intermediate_size: Size = 5632
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: Size = 512

    @property
    def experts(self) -> Experts:
        return with_shared_expert(super().experts, self.shared_expert_intermediate_size)


class Qwen35Moe(Qwen3Next):
    """Every layer has experts, and their weights are always renormalized."""

    grouped: ClassVar[bool] = False

    def feed_forward(self, layer: int) -> Experts:
        return replace(self.experts, renormalize=True)
