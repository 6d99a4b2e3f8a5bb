"""Qwen2 (and Qwen2.5) and Qwen3."""

from typing import ClassVar

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size, attention_biases


class Qwen(DecoderConfig):
    """What all Qwen families share."""

    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else self._slides_by_default(layer)
        return self.sliding_window if self.use_sliding_window and slides else None

    def _slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen2(Qwen):
    @property
    def biased(self) -> frozenset[str]:
        return frozenset(("q_proj", "k_proj", "v_proj"))


class Qwen3(Qwen):
    qk_norm: ClassVar[bool] = True

    head_dim: Size | None = 128
    attention_bias: bool = False

    @property
    def biased(self) -> frozenset[str]:
        return attention_biases(self.attention_bias)
