"""Qwen2 (and Qwen2.5) and Qwen3."""

from dataclasses import replace

from pissa_serve.actors.models.decoder_config import Count, DecoderConfig, Size, attention_biases
from pissa_serve.actors.models.description.mixers import Attention


class Qwen(DecoderConfig):
    """What all Qwen families share."""

    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def attention(self, layer: int) -> Attention:
        slides = self.use_sliding_window and self._slides(layer)
        return replace(super().attention(layer), window=self.sliding_window if slides else None)

    def _slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self._slides_by_default(layer)

    def _slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen2(Qwen):
    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), biased=attention_biases(True) - {"o_proj"})


class Qwen3(Qwen):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), biased=attention_biases(self.attention_bias), qk_norm="each head")
