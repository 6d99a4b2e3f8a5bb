"""The part of `config.json` that a Llama-like decoder needs, read without transformers.

A family is a subclass that states its own defaults and whatever it does differently.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Size = Annotated[int, Field(ge=1, le=2**24)]
Count = Annotated[int, Field(ge=1, le=4096)]
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("low_freq_factor", "high_freq_factor", "factor"),
    "yarn": (),
}
"""The rotary scalings that run on Megatron, with the settings that have no default."""


@dataclass(frozen=True)
class Experts:
    """The mixture-of-experts block of a family."""

    count: int
    top_k: int
    width: int
    renormalize: bool = True
    """Whether the chosen experts' probabilities are scaled to sum to one."""
    shared_width: int = 0
    """The width of a gated expert that every token visits; 0 without one."""
    block: str = "mlp"
    """The block's attribute name in transformers."""


@dataclass(frozen=True)
class Multipliers:
    """Constant factors on the embedding, on each residual branch, on attention scores and on logits."""

    attention: float
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class DecoderConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    qk_norm: ClassVar[bool] = False

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = Field(32768, ge=1)
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"{self.num_attention_heads} heads cannot share {self.kv_heads} key-value heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"{len(self.layer_types)} layer_types do not match {self.num_hidden_layers} layers")
        if self.experts and self.experts.top_k > self.experts.count:
            raise ValueError(f"a token cannot visit {self.experts.top_k} of {self.experts.count} experts")
        for name in ("rope_theta", *ROPE_TYPES.get(str(self.rope["rope_type"]), ())):
            if not (isinstance(value := self.rope.get(name), int | float) and value > 0):
                raise ValueError(f"the rotary embedding needs a positive {name}")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        """The rotary settings in transformers 5's form, whichever form the file has."""
        given = self.rope_scaling or self.rope_parameters or {}
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        return defaults | {key: value for key, value in given.items() if value is not None}

    @property
    def biased(self) -> frozenset[str]:
        """The projections that have a bias."""
        return frozenset()

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers(attention=self.head_size**-0.5)

    @property
    def experts(self) -> Experts | None:
        return None

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None

    def window(self, layer: int) -> int | None:
        """How many positions a token sees in this layer, itself included. None: all before it."""
        return None

    @property
    def runs_on_megatron(self) -> bool:
        return (
            self.hidden_act == "silu"
            and str(self.rope["rope_type"]) in ROPE_TYPES
            and self.rope["partial_rotary_factor"] == 1
            # Megatron has one switch for the biases of the attention output and of the experts.
            and not (self.experts and "o_proj" in self.biased)
        )


def attention_biases(present: bool) -> frozenset[str]:
    return frozenset(("q_proj", "k_proj", "v_proj", "o_proj") if present else ())
