"""Phi-3 and Phi-4: Llama with fused projections."""

from dataclasses import replace
from typing import ClassVar

from pissa_serve.actors.models.decoder_config import DecoderConfig, Size
from pissa_serve.actors.models.description.feed_forward import Mlp
from pissa_serve.actors.models.description.mixers import Attention


class Phi3(DecoderConfig):
    partial_rotary: ClassVar[bool] = True

    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), window=self.sliding_window, fused=True)

    def feed_forward(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size, fused=True)

    @property
    def runs_on_megatron(self) -> bool:
        """Every scaling in this family, also one that is called yarn, depends on the sequence's length."""
        return super().runs_on_megatron and self.rotary.settings["rope_type"] == "default"
