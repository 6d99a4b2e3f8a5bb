"""A whole model: its layers, and what lies before and after them."""

from collections.abc import Iterator
from dataclasses import dataclass

from pissa_serve.actors.models.description.feed_forward import Experts, Mlp
from pissa_serve.actors.models.description.mixers import Mixer


@dataclass(frozen=True)
class Norm:
    """The kind of RMS norm that a model uses throughout."""

    eps: float
    zero_centred: bool = False
    """Whether it multiplies by one plus its weight."""
    wide: bool = False
    """Whether it multiplies in fp32, and otherwise after rounding to the model's dtype."""


@dataclass(frozen=True)
class NormNames:
    """A layer's norms. Those after a block apply before its result joins the residual stream."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


@dataclass(frozen=True)
class Multipliers:
    """Constant factors on the embedding, on each block's result and on the logits."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    rounds_embedding: bool = False
    """Whether the embedding's factor is first rounded to the model's dtype."""


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: Mlp | Experts
    norms: NormNames

    def dense_blocks(self) -> Iterator[tuple[str, Mixer | Mlp]]:
        """All but the routed experts, each with its path within the layer."""
        yield self.mixer.name, self.mixer
        if isinstance(self.feed_forward, Mlp):
            yield self.feed_forward.name, self.feed_forward
        elif self.feed_forward.shared:
            yield f"{self.feed_forward.name}.{self.feed_forward.shared.name}", self.feed_forward.shared


@dataclass(frozen=True)
class Decoder:
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm: Norm
    multipliers: Multipliers
    tied: bool
    """Whether the output head is the embedding, unless the checkpoint holds both."""
    path: str = "model"
    """The decoder's module within the model that transformers builds."""

    @property
    def experts(self) -> Experts | None:
        """All layers that have experts have them alike."""
        return next((layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Experts)), None)

    def layer_path(self, number: int) -> str:
        return f"{self.path}.layers.{number}"
