"""The blocks that work on each token alone."""

from dataclasses import dataclass
from typing import Literal

from pissa_serve.actors.models.description.linear import Linear, Vectors


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate) × up)"""

    width: int
    activation: Literal["silu", "gelu_tanh"] = "silu"
    biased: frozenset[str] = frozenset()
    fused: bool = False
    """Whether one `gate_up_proj` gives the gate, and then the rest."""
    name: str = "mlp"

    def linears(self, hidden: int) -> list[Linear]:
        return _gated(self.width, hidden, self.fused)

    def vectors(self, hidden: int) -> Vectors:
        return {}

    def split_fault(self, tp: int) -> str | None:
        return f"does not divide the model's {self.width} MLP features" if self.width % tp else None


@dataclass(frozen=True)
class SigmoidRouting:
    """Experts are chosen by a sigmoid plus a fixed correction, from the groups whose best two score highest."""

    groups: int
    top_groups: int
    scale: float


@dataclass(frozen=True)
class ClampedGate:
    """gate × sigmoid(sharpness × gate) × (up + 1), after both have been clamped to the limit."""

    sharpness: float
    limit: float


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs."""

    count: int
    top_k: int
    width: int
    renormalize: bool = True
    """Whether the chosen experts' weights are scaled to sum to one."""
    sigmoid: SigmoidRouting | None = None
    """None: the router is a softmax."""
    shared: Mlp | None = None
    """An expert that every token visits."""
    shared_gate: bool = False
    """Whether a sigmoid weighs the shared expert."""
    clamped: ClampedGate | None = None
    """None: the activation is SiLU."""
    interleaved: bool = False
    """Whether the experts are stored [experts, in, out], with gate and up alternating in one `gate_up_proj`."""
    biases: bool = False
    """Whether the router and the experts have them."""
    name: str = "mlp"

    def expert_linears(self, hidden: int) -> list[Linear]:
        """Those of each routed expert."""
        return _gated(self.width, hidden, self.interleaved)

    def vectors(self, hidden: int) -> Vectors:
        """The router is called `gate` here, whatever the checkpoint calls it."""
        vectors: Vectors = {"gate.weight": (self.count, hidden)}
        if self.sigmoid:
            vectors["gate.e_score_correction_bias"] = (self.count,)
        if self.shared_gate:
            vectors["shared_expert_gate.weight"] = (1, hidden)
        if self.biases:
            vectors["gate.bias"] = (self.count,)
            vectors["experts.gate_up_proj_bias"] = (self.count, 2 * self.width)
            vectors["experts.down_proj_bias"] = (self.count, hidden)
        return vectors

    def split_fault(self, tp: int) -> str | None:
        if self.shared and self.shared.width % tp:
            return f"does not divide the model's {self.shared.width} shared-expert features"
        return None


def _gated(width: int, hidden: int, fused: bool) -> list[Linear]:
    first = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
    return [Linear(first, hidden), Linear({"down_proj": hidden}, width, splits_inputs=True)]
