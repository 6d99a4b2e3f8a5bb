"""SmolLM3: Llama, with no rotary embedding in some layers."""

from dataclasses import replace

from pissa_serve.actors.models.decoder_config import Count, Size
from pissa_serve.actors.models.description.mixers import Attention
from pissa_serve.actors.models.families.llama import Llama


class SmolLm3(Llama):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: int = 32768
    tie_word_embeddings: bool = True
    rope_theta: float = 2e6
    no_rope_layers: tuple[int, ...] | None = None
    """Despite its name, 1 marks a layer that has the rotary embedding."""
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None

    def attention(self, layer: int) -> Attention:
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"{len(self.no_rope_layers)} no_rope_layers do not match {self.num_hidden_layers} layers")
        rotates = self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        by_default = self.use_sliding_window and not rotates
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else by_default
        rotary, window = self.rotary if rotates else None, self.sliding_window if slides else None
        return replace(super().attention(layer), rotary=rotary, window=window)
