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


def stage_layers(num_layers: int, stages: int, stage: int) -> range:
    """Where they do not divide, the first stages take one more, since the last also has the head."""
    each, spare = divmod(num_layers, stages)
    start = stage * each + min(stage, spare)
    return range(start, start + each + (stage < spare))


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
        return stage_layers(num_layers, self.layout.pp, self.pp)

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
    axes = _axes(architecture)
    faults = [
        f"{axis.upper()}={asked[axis]} {fault}" for axis in axes if (fault := _fault(axis, asked[axis], architecture))
    ]
    if not architecture.num_experts and (asked["ep"] > 1 or asked["etp"] != asked["tp"]):
        faults.append("the model has no experts for EP or ETP to split")
    if faults:
        choices = [_nearest_degrees(axis, asked[axis], architecture) for axis in axes]
        valid = [dict(zip(axes, degrees, strict=True)) for degrees in itertools.product(*choices)]
        valid.sort(key=lambda layout: sum(abs(math.log(layout[axis] / asked[axis])) for axis in layout))
        nearest = "; ".join(_describe(layout, architecture) for layout in valid[:3])
        raise LayoutError(f"Impossible layout: {faults[0]}. The nearest valid layouts: {nearest}.")


def _fault(axis: str, degree: int, architecture: Architecture) -> str | None:
    """Why the model cannot be split so many ways along this axis."""
    layers, experts = architecture.decoder.layers, architecture.decoder.experts
    if axis == "tp":
        faults = (block.split_fault(degree) for layer in layers for block in (layer.mixer, layer.feed_forward))
        return next(filter(None, faults), None)
    if axis == "pp":
        return f"exceeds the model's {len(layers)} layers" if degree > len(layers) else None
    assert experts is not None
    size, what = (experts.count, "experts") if axis == "ep" else (experts.width, "features per expert")
    return f"does not divide the model's {size} {what}" if size % degree else None


def _nearest_degrees(axis: str, wanted: int, architecture: Architecture) -> list[int]:
    def first_valid(degrees: range) -> list[int]:
        return list(itertools.islice((each for each in degrees if not _fault(axis, each, architecture)), 1))

    below = first_valid(range(wanted, 0, -1))
    return below if below == [wanted] else below + first_valid(range(wanted + 1, 4 * wanted))


def _axes(architecture: Architecture | None) -> tuple[str, ...]:
    return ("tp", "pp", "ep", "etp") if architecture and architecture.num_experts else ("tp", "pp")


def _describe(degrees: dict[str, int], architecture: Architecture | None) -> str:
    return " ".join(f"{axis.upper()}={degrees[axis]}" for axis in _axes(architecture))
