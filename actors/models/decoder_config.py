"""Turn a `config.json` into a description, without transformers.

This class describes a plain Llama-like model. A family is a subclass that states its own defaults, and overrides
whatever it does differently.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pissa_serve.actors.models.description.decoder import Decoder, Layer, Multipliers, Norm, NormNames
from pissa_serve.actors.models.description.feed_forward import Experts, Mlp
from pissa_serve.actors.models.description.mixers import Attention, Mixer, Rotary

Size = Annotated[int, Field(ge=1, le=2**24)]
Count = Annotated[int, Field(ge=1, le=4096)]
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("low_freq_factor", "high_freq_factor", "factor"),
    "yarn": (),
}
"""The rotary scalings that run on Megatron, with the settings that have no default."""


class DecoderConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    norms: ClassVar[NormNames] = NormNames()
    partial_rotary: ClassVar[bool] = False
    """Whether the family obeys `partial_rotary_factor`."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = Field(32768, ge=1)
    original_max_position_embeddings: Size | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    layer_types: tuple[str, ...] | None = None

    def describe(self) -> Decoder:
        numbers = range(self.num_hidden_layers)
        layers = tuple(Layer(self.mixer(layer), self.feed_forward(layer), self.norms) for layer in numbers)
        return Decoder(self.vocab_size, self.hidden_size, layers, self.norm, self.multipliers, self.tie_word_embeddings)

    def mixer(self, layer: int) -> Mixer:
        return self.attention(layer)

    def attention(self, layer: int) -> Attention:
        return Attention(self.num_attention_heads, self.kv_heads, self.head_size, self.head_size**-0.5, self.rotary)

    def feed_forward(self, layer: int) -> Mlp | Experts:
        return self.experts or Mlp(self.intermediate_size)

    @property
    def experts(self) -> Experts | None:
        return None

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps)

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers()

    @property
    def runs_on_megatron(self) -> bool:
        """Whether the description is exact. Otherwise transformers runs the model."""
        return self.hidden_act == "silu" and self._can_run(self.rotary)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @functools.cached_property
    def rotary(self) -> Rotary:
        return self._rotary_of(self.rope_scaling or self.rope_parameters or {}, self.rope_theta)

    def _rotary_of(self, given: Mapping[str, Any], theta: float) -> Rotary:
        """`given` may be in transformers 5's form, or an older `rope_scaling`."""
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        settings = defaults | {key: value for key, value in given.items() if value is not None}
        if self.original_max_position_embeddings:
            settings["original_max_position_embeddings"] = self.original_max_position_embeddings
        needed = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
        for name in (*needed, *ROPE_TYPES.get(str(settings["rope_type"]), ())):
            if not (isinstance(value := settings.get(name), int | float) and value > 0):
                raise ValueError(f"the rotary embedding needs a positive {name}")
        settings.setdefault("factor", self.max_position_embeddings / settings["original_max_position_embeddings"])
        return Rotary(settings, int(self.head_size * settings["partial_rotary_factor"]))

    def _can_run(self, rotary: Rotary) -> bool:
        fits = rotary.features == self.head_size or (self.partial_rotary and 0 < rotary.features < self.head_size)
        return str(rotary.settings["rope_type"]) in ROPE_TYPES and fits and rotary.features % 2 == 0

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"{self.num_attention_heads} heads cannot share {self.kv_heads} key-value heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"{len(self.layer_types)} layer_types do not match {self.num_hidden_layers} layers")
        if self.experts and self.experts.top_k > self.experts.count:
            raise ValueError(f"a token cannot visit {self.experts.top_k} of {self.experts.count} experts")
        self.describe()  # whatever else a family objects to
        return self


def attention_biases(present: bool) -> frozenset[str]:
    return frozenset(("q_proj", "k_proj", "v_proj", "o_proj") if present else ())
