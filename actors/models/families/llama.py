"""Llama, and the many models that share its layout, such as SmolLM2."""

from pissa_serve.actors.models.decoder_config import DecoderConfig, attention_biases


class Llama(DecoderConfig):
    max_position_embeddings: int = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def biased(self) -> frozenset[str]:
        return attention_biases(self.attention_bias).union(
            ("gate_proj", "up_proj", "down_proj") if self.mlp_bias else ()
        )
