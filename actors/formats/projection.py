"""A linear map that can carry an adapter, and where a checkpoint keeps its weight."""

from collections.abc import Sequence
from dataclasses import dataclass

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.lora import LoraSettings

HEAD = "lm_head"
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
ANY_NUMBER = "*"
"""In a target, it stands for the number of a layer or an expert."""
MOST_LEFT_OUT = 0.5
"""The share of the default targets' weights that may be too narrow for the rank."""


@dataclass(frozen=True, slots=True)
class Stored:
    """Where an [out, in] matrix lies within a checkpoint tensor."""

    tensor: str
    index: int | None = None
    """Its position along the first axis of a 3-D tensor of fused experts."""
    first_output: int = 0
    """Its first output feature, where it shares the tensor with another matrix (gate and up)."""
    transposed: bool = False
    """Whether the tensor holds [in, out]."""

    def region(self, outputs: range, inputs: range) -> tuple[int | slice, ...]:
        """The index into the tensor that selects these features, in the tensor's own axis order."""
        rows = slice(self.first_output + outputs.start, self.first_output + outputs.stop)
        columns = slice(inputs.start, inputs.stop)
        matrix = (columns, rows) if self.transposed else (rows, columns)
        return matrix if self.index is None else (self.index, *matrix)


@dataclass(frozen=True, slots=True)
class Projection:
    """One projection as Hugging Face sees it: `q_proj`, or expert 7's `up_proj`, never a fused pair."""

    name: str
    """The module path. Routed experts are `….experts.{e}.{gate,up,down}_proj` in every family."""
    out_features: int
    in_features: int
    stored: Stored
    layer: int | None
    expert: int | None = None

    @property
    def target(self) -> str:
        return self.name.rpartition(".")[2]

    def matches(self, target: str) -> bool:
        if ANY_NUMBER not in target:
            return f".{self.name}".endswith(f".{target}")
        wanted, parts = target.split("."), self.name.split(".")
        pairs = zip(reversed(wanted), reversed(parts), strict=False)
        return len(wanted) <= len(parts) and all(a == b or (a == ANY_NUMBER and b.isdigit()) for a, b in pairs)

    def rank_under(self, settings: LoraSettings) -> int:
        return settings.expert_rank if self.expert is not None and settings.expert_rank else settings.rank

    @property
    def writes_hidden(self) -> bool:
        """Of an expert's projection: whether its outputs are the hidden state, and not its inputs."""
        return self.target == "down_proj"

    def stack_under(self, settings: LoraSettings) -> str | None:
        """With shared experts, the name of all those in its layer that have one factor between them."""
        if self.expert is None or settings.expert_sharing == "none":
            return None
        return f"{self.name.rsplit('.', 2)[0]}.{'down_proj' if self.writes_hidden else 'gate_up_proj'}"

    def factor_owners(self, settings: LoraSettings) -> tuple[str, str]:
        """Whose its A and its B are: its own, or on the hidden side its stack's."""
        outer = self.stack_under(settings) or self.name
        return (self.name, outer) if self.writes_hidden else (outer, self.name)

    def is_narrow(self, settings: LoraSettings) -> bool:
        return self.rank_under(settings) > min(self.out_features, self.in_features)


def select_projections(projections: Sequence[Projection], settings: LoraSettings) -> list[Projection]:
    """The projections that get an adapter. A setting that would have no effect is refused."""
    chosen = wide_enough(named_projections(projections, settings), settings)
    if settings.expert_sharing != "none":
        _check_sharing(projections, chosen)
    return chosen


def named_projections(projections: Sequence[Projection], settings: LoraSettings) -> list[Projection]:
    """Those in the settings' targets and layers, whatever the rank."""
    chosen = [p for p in projections if p.name != HEAD]
    if settings.targets is not None:
        for target in settings.targets:
            if not any(p.matches(target) for p in projections):
                known = ", ".join(dict.fromkeys(p.target for p in projections))
                raise InvalidRequestError(f"The model has no projection named {target!r}. It has: {known}.")
        chosen = [p for p in projections if any(p.matches(target) for target in settings.targets)]
    if settings.layers is not None:
        layers = set(settings.layers)
        if missing := layers - {p.layer for p in chosen}:
            last = max(p.layer or 0 for p in projections)
            raise InvalidRequestError(
                f"Layer {min(missing)} has no targeted projection. The model's layers are 0 to {last}."
            )
        chosen = [p for p in chosen if p.layer is None or p.layer in layers]
        for target in settings.targets or ():
            if not any(p.matches(target) for p in chosen):
                raise InvalidRequestError(f"None of the chosen layers has a projection named {target!r}.")
    return chosen


def wide_enough(chosen: Sequence[Projection], settings: LoraSettings) -> list[Projection]:
    """Leaves out those that are narrower than the rank, unless the user asked for them or they are the greater part."""
    if settings.expert_rank is not None and all(p.expert is None for p in chosen):
        raise InvalidRequestError("An expert rank was given, but no expert is targeted.")
    narrow = [p for p in chosen if p.is_narrow(settings)]
    if settings.targets is not None or _weights(narrow) > MOST_LEFT_OUT * _weights(chosen):
        _refuse_any(narrow, settings)
    if settings.expert_rank is not None:
        _refuse_any([p for p in narrow if p.expert is not None], settings)
    return [p for p in chosen if not p.is_narrow(settings)]


def _check_sharing(projections: Sequence[Projection], chosen: Sequence[Projection]) -> None:
    names, kinds = {p.name for p in chosen}, {(p.layer, p.target) for p in chosen if p.expert is not None}
    if not kinds:
        raise InvalidRequestError("Expert sharing was asked for, but no expert is targeted.")
    for p in projections:
        if p.expert is not None and (p.layer, p.target) in kinds and p.name not in names:
            raise InvalidRequestError(f"Experts that share a factor are targeted all together, but {p.name} is not.")


def _weights(projections: Sequence[Projection]) -> int:
    return sum(p.out_features * p.in_features for p in projections)


def _refuse_any(narrow: Sequence[Projection], settings: LoraSettings) -> None:
    if narrow:
        p = min(narrow, key=lambda p: min(p.out_features, p.in_features))
        raise InvalidRequestError(
            f"Rank {p.rank_under(settings)} is too large for {p.name}, which is {p.out_features}×{p.in_features}. "
            f"Choose at most {min(p.out_features, p.in_features)}, or leave that projection out."
        )
