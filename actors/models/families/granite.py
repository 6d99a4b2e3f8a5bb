"""Granite MoE."""

from pydantic import PositiveFloat

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Experts, Multipliers, attention_biases


class GraniteMoe(DecoderConfig):
    max_position_embeddings: int = 2048
    attention_bias: bool = False
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    @property
    def biased(self) -> frozenset[str]:
        return attention_biases(self.attention_bias)

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers(
            self.attention_multiplier, self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling
        )

    @property
    def experts(self) -> Experts:
        return Experts(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size, block="block_sparse_moe"
        )
