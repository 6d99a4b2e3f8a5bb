"""DeepSeek-V3, and GLM-4 MoE, which has its experts and ordinary attention."""

import math
from dataclasses import replace
from typing import ClassVar

from pydantic import AliasChoices, Field

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size, attention_biases
from pissa_serve.actors.models.description.feed_forward import Experts, Mlp, SigmoidRouting
from pissa_serve.actors.models.description.mixers import Attention, LatentAttention


class DeepseekExperts(DecoderConfig):
    attention_bias: bool = False
    n_routed_experts: Count = Field(validation_alias=AliasChoices("n_routed_experts", "num_local_experts"))
    num_experts_per_tok: Count
    moe_intermediate_size: Size
    n_shared_experts: int = Field(1, ge=0, le=4096)
    norm_topk_prob: bool | None = True
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: float = 2.5
    first_k_dense_replace: int = 3

    def feed_forward(self, layer: int) -> Mlp | Experts:
        return Mlp(self.intermediate_size) if layer < self.first_k_dense_replace else self.experts

    @property
    def experts(self) -> Experts:
        count, top_k, width = self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size
        per_group, rest = divmod(count, self.n_group)
        if rest or per_group < 2 or self.topk_group > self.n_group or top_k > self.topk_group * per_group:
            raise ValueError(f"{top_k} of {count} experts cannot come from {self.topk_group} of {self.n_group} groups")
        routing = SigmoidRouting(self.n_group, self.topk_group, self.routed_scaling_factor)
        shared = Mlp(width * self.n_shared_experts, name="shared_experts") if self.n_shared_experts else None
        return Experts(count, top_k, width, bool(self.norm_topk_prob), routing, shared)


class DeepseekV3(DeepseekExperts):
    max_position_embeddings: int = 4096
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True

    def mixer(self, layer: int) -> LatentAttention:
        rope, scale = self.rotary.settings, (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
            scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
        return LatentAttention(
            heads=self.num_attention_heads,
            query_latent=self.q_lora_rank,
            kv_latent=self.kv_lora_rank,
            plain_size=self.qk_nope_head_dim,
            value_size=self.v_head_dim,
            scale=scale,
            rotary=self.rotary,
            interleaved=bool(self.rope_interleave),
            biased=frozenset(("q_a_proj", "kv_a_proj_with_mqa", "o_proj") if self.attention_bias else ()),
        )

    @property
    def kv_heads(self) -> int:
        return self.num_attention_heads

    @property
    def head_size(self) -> int:
        """As far as the rotary embedding is concerned."""
        return self.qk_rope_head_dim


class Glm4Moe(DeepseekExperts):
    partial_rotary: ClassVar[bool] = True

    num_key_value_heads: Count | None = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: int = 1
    use_qk_norm: bool = False

    def attention(self, layer: int) -> Attention:
        biased = attention_biases(self.attention_bias) - {"o_proj"}
        return replace(super().attention(layer), biased=biased, qk_norm="each head" if self.use_qk_norm else None)
