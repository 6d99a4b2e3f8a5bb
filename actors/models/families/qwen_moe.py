"""Qwen2-MoE, with its shared expert, and Qwen3-MoE."""

from dataclasses import replace

from pydantic import AliasChoices, Field

from pissa_serve.actors.models.decoder_config import Count, Experts, Size
from pissa_serve.actors.models.families.qwen import Qwen, Qwen2, Qwen3


class QwenExperts(Qwen):
    num_experts: Count = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Count
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @property
    def experts(self) -> Experts:
        return Experts(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size, self.norm_topk_prob)

    def has_experts(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0


class Qwen2Moe(QwenExperts, Qwen2):
    num_key_value_heads: Count | None = 16
    shared_expert_intermediate_size: Size = 5632
    qkv_bias: bool = True

    @property
    def biased(self) -> frozenset[str]:
        return super().biased if self.qkv_bias else frozenset()

    @property
    def experts(self) -> Experts:
        return replace(super().experts, shared_width=self.shared_expert_intermediate_size)

    def _slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < self.max_window_layers


class Qwen3Moe(QwenExperts, Qwen3):
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None
