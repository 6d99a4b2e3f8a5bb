"""The blocks through which a token sees earlier ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pissa_serve.actors.models.description.linear import Linear, Vectors


@dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary position embedding. Layers that share this object share its sines and cosines."""

    settings: Mapping[str, Any]
    """As in transformers' `rope_parameters`, with nothing left out."""
    features: int


@dataclass(frozen=True)
class Attention:
    name: ClassVar[str] = "self_attn"

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None
    """It turns the first features of each head."""
    window: int | None = None
    """How many positions a token sees, itself included. None: all before it."""
    biased: frozenset[str] = frozenset()
    qk_norm: Literal["each head", "all heads"] | None = None
    fused: bool = False
    """Whether one `qkv_proj` gives all queries, then the keys, then the values."""
    gated: bool = False
    """Whether each head's query is followed by as many features, whose sigmoid multiplies the head's output."""
    sinks: bool = False
    """Whether each head has a fixed score that joins its softmax and has no value."""

    @property
    def query_size(self) -> int:
        return 2 * self.head_size if self.gated else self.head_size

    def linears(self, hidden: int) -> list[Linear]:
        queries, keys = self.heads * self.query_size, self.kv_heads * self.head_size
        first = {"qkv_proj": queries + 2 * keys} if self.fused else {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return [Linear(first, hidden), Linear({"o_proj": hidden}, self.heads * self.head_size, splits_inputs=True)]

    def vectors(self, hidden: int) -> Vectors:
        vectors: Vectors = {"sinks": (self.heads,)} if self.sinks else {}
        if self.qk_norm:
            queries, keys = (self.heads, self.kv_heads) if self.qk_norm == "all heads" else (1, 1)
            vectors |= {"q_norm.weight": (queries * self.head_size,), "k_norm.weight": (keys * self.head_size,)}
        return vectors

    def split_fault(self, tp: int) -> str | None:
        """Several ranks may share a key-value head."""
        if self.heads % tp:
            return f"does not divide the model's {self.heads} attention heads"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"is neither a divisor nor a multiple of the model's {self.kv_heads} key-value heads"
        return None

    def cached(self, tp: int) -> tuple[int, int]:
        """The heads and the head size of the keys that a rank caches for a token, and of its values."""
        return max(1, self.kv_heads // tp), self.head_size


@dataclass(frozen=True)
class LatentAttention:
    """Keys and values are expanded from one narrow vector a token. All heads share the keys' rotary part."""

    name: ClassVar[str] = "self_attn"
    norm_eps: ClassVar[float] = 1e-6

    heads: int
    query_latent: int | None
    """None where the queries come from a plain projection."""
    kv_latent: int
    plain_size: int
    """A query's or key's features before the rotary ones."""
    value_size: int
    scale: float
    rotary: Rotary
    interleaved: bool
    """Whether the rotary embedding pairs neighbouring features."""
    biased: frozenset[str] = frozenset()

    @property
    def key_size(self) -> int:
        return self.plain_size + self.rotary.features

    def linears(self, hidden: int) -> list[Linear]:
        queries, latent = self.heads * self.key_size, {"kv_a_proj_with_mqa": self.kv_latent + self.rotary.features}
        if self.query_latent is None:
            first = [Linear({"q_proj": queries} | latent, hidden)]
        else:
            first = [
                Linear({"q_a_proj": self.query_latent} | latent, hidden),
                Linear({"q_b_proj": queries}, self.query_latent),
            ]
        return [
            *first,
            Linear({"kv_b_proj": self.heads * (self.plain_size + self.value_size)}, self.kv_latent),
            Linear({"o_proj": hidden}, self.heads * self.value_size, splits_inputs=True),
        ]

    def vectors(self, hidden: int) -> Vectors:
        latents = {"q_a_layernorm.weight": self.query_latent, "kv_a_layernorm.weight": self.kv_latent}
        return {name: (size,) for name, size in latents.items() if size}

    def split_fault(self, tp: int) -> str | None:
        return f"does not divide the model's {self.heads} attention heads" if self.heads % tp else None

    def cached(self, tp: int) -> tuple[int, int]:
        """Keys and values are cached expanded, because each adapter expands them in its own way."""
        return self.heads // tp, max(self.key_size, self.value_size)


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net: a short causal convolution, and then a recurrent matrix for each value head."""

    name: ClassVar[str] = "linear_attn"
    biased: ClassVar[frozenset[str]] = frozenset()
    rotary: ClassVar[None] = None

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """How many tokens the convolution sees."""
    grouped: bool = False
    """Whether two projections give everything, laid out key head by key head."""

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def linears(self, hidden: int) -> list[Linear]:
        heads, values = self.value_heads, self.value_heads * self.value_size
        if self.grouped:
            first = {"in_proj_qkvz": self.channels + values, "in_proj_ba": 2 * heads}
        else:
            first = {"in_proj_qkv": self.channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        return [Linear(first, hidden), Linear({"out_proj": hidden}, values, splits_inputs=True)]

    def vectors(self, hidden: int) -> Vectors:
        return {
            "conv1d.weight": (self.channels, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_size,),
        }

    def split_fault(self, tp: int) -> str | None:
        return f"does not divide the model's {self.key_heads} delta-net key heads" if self.key_heads % tp else None


Mixer = Attention | LatentAttention | DeltaNet
