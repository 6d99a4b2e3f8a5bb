"""Which layouts fit a model, and what a layout gives each rank."""

import itertools
import math
from dataclasses import dataclass

from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.clients.errors import LayoutError
from pissa_serve.clients.schemas.layout import Layout, LayoutOptions


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` equal consecutive pieces of `total`. Where it does not divide, the last pieces fall short."""
    size = -(-total // parts)
    return range(min(index * size, total), min((index + 1) * size, total))


@dataclass(frozen=True)
class Place:
    """A rank's coordinates, in Megatron's order: tensor varies fastest, then expert, data and pipeline."""

    layout: Layout
    rank: int
    tp: int
    dp: int
    pp: int
    etp: int
    ep: int
    expert_dp: int

    @classmethod
    def of(cls, layout: Layout, rank: int) -> "Place":
        pp, within_stage = divmod(rank, layout.ranks // layout.pp)
        dp, tp = divmod(within_stage, layout.tp)
        expert_dp, ep = divmod(within_stage // layout.etp, layout.ep)
        return cls(layout, rank, tp, dp, pp, within_stage % layout.etp, ep, expert_dp)

    @property
    def first_stage(self) -> bool:
        return self.pp == 0

    @property
    def last_stage(self) -> bool:
        return self.pp == self.layout.pp - 1

    def layers(self, num_layers: int) -> range:
        return share(num_layers, self.layout.pp, self.pp)

    def experts(self, num_experts: int) -> range:
        return share(num_experts, self.layout.ep, self.ep)


def resolve_layout(options: LayoutOptions, architecture: Architecture | None, available_ranks: int) -> Layout:
    """Fill in what was left open, using as many of the available ranks as the layout can."""
    asked = {"tp": options.tp, "pp": options.pp, "ep": options.ep, "etp": options.etp or options.tp}
    if architecture is None:
        if max(asked.values()) > 1:
            raise LayoutError(
                "This model does not run on Megatron, so its matrices are dealt to the ranks whole. "
                "The valid layouts are TP=1 PP=1 EP=1 with any number of ranks."
            )
    else:
        _check_degrees(asked, architecture)
    unit = math.lcm(asked["tp"], asked["etp"] * asked["ep"]) * asked["pp"]
    ranks = options.ranks or max(unit, available_ranks // unit * unit)
    if ranks % unit:
        nearest = " or ".join(str(n) for n in (ranks // unit * unit, (ranks // unit + 1) * unit) if n)
        raise LayoutError(
            f"{_describe(asked, architecture)} needs a multiple of {unit} ranks, not {ranks}. "
            f"The nearest valid counts: {nearest}."
        )
    return Layout(**asked, ranks=ranks)


def _check_degrees(asked: dict[str, int], architecture: Architecture) -> None:
    sizes = _divided_sizes(architecture)
    faults = [
        f"{axis.upper()}={asked[axis]} does not divide the model's {size} {what}"
        for axis, divided in sizes.items()
        for what, size in divided.items()
        if size % asked[axis]
    ]
    if not architecture.num_experts and (asked["ep"] > 1 or asked["etp"] != asked["tp"]):
        faults.append("the model has no experts for EP or ETP to split")
    if faults:
        choices = [_nearest_divisors(math.gcd(*sizes[axis].values()), asked[axis]) for axis in sizes]
        valid = [dict(zip(sizes, degrees, strict=True)) for degrees in itertools.product(*choices)]
        valid.sort(key=lambda layout: sum(abs(math.log(layout[axis] / asked[axis])) for axis in layout))
        nearest = "; ".join(_describe(layout, architecture) for layout in valid[:3])
        raise LayoutError(f"Impossible layout: {faults[0]}. The nearest valid layouts: {nearest}.")


def _divided_sizes(architecture: Architecture) -> dict[str, dict[str, int]]:
    """For each axis, the sizes that it has to divide."""
    config = architecture.config
    sizes = {"tp": {"key-value heads": config.kv_heads}, "pp": {"layers": architecture.num_layers}}
    if len(architecture.routers) < architecture.num_layers:
        sizes["tp"]["MLP features"] = config.intermediate_size
    if config.experts:
        if config.experts.shared_width:
            sizes["tp"]["shared-expert features"] = config.experts.shared_width
        sizes |= {"ep": {"experts": config.experts.count}, "etp": {"features per expert": config.experts.width}}
    return sizes


def _nearest_divisors(size: int, wanted: int) -> list[int]:
    if size % wanted == 0:
        return [wanted]
    divisors = [d for d in range(1, size + 1) if size % d == 0]
    return [d for d in divisors if d < wanted][-1:] + [d for d in divisors if d > wanted][:1]


def _describe(degrees: dict[str, int], architecture: Architecture | None) -> str:
    axes = ("tp", "pp", "ep", "etp") if architecture and architecture.num_experts else ("tp", "pp")
    return " ".join(f"{axis.upper()}={degrees[axis]}" for axis in axes)
