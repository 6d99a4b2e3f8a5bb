"""Qwen2-MoE, with its shared expert, and Qwen3-MoE."""

from dataclasses import replace

from pydantic import AliasChoices, Field

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size
from pissa_serve.actors.models.description.feed_forward import Experts, Mlp
from pissa_serve.actors.models.description.mixers import Attention
from pissa_serve.actors.models.families.qwen import Qwen2, Qwen3


class QwenExperts(DecoderConfig):
    num_experts: Count = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Count
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @property
    def experts(self) -> Experts:
        return Experts(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size, self.norm_topk_prob)

    def feed_forward(self, layer: int) -> Mlp | Experts:
        sparse = layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0
        return self.experts if sparse else Mlp(self.intermediate_size)


def with_shared_expert(experts: Experts, width: int) -> Experts:
    return replace(experts, shared=Mlp(width, name="shared_expert"), shared_gate=True)


class Qwen2Moe(Qwen2, QwenExperts):
    num_key_value_heads: Count | None = 16
    shared_expert_intermediate_size: Size = 5632
    qkv_bias: bool = True

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return attention if self.qkv_bias else replace(attention, biased=frozenset())

    @property
    def experts(self) -> Experts:
        return with_shared_expert(super().experts, self.shared_expert_intermediate_size)

    def _slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < self.max_window_layers


class Qwen3Moe(Qwen3, QwenExperts):
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = None

    def _slides(self, layer: int) -> bool:
        return True
