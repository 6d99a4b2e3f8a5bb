"""How large an adapter is on a rank."""

from collections import Counter

from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.geometry import local_sites
from pissa_serve.actors.models.layouts import Place
from pissa_serve.actors.models.stage import Outline
from pissa_serve.clients.schemas.layout import Layout

GRADIENTS = 2
"""That of finished requests, and that of the request under way."""
DECOMPOSED_RANK = 64
"""A pool decomposes at no lower rank than this, and keeps the factors in host memory."""


class AdapterSize:
    """For an adapter whose products are in fp32."""

    def __init__(self, outline: Outline, spec: AdapterSpec) -> None:
        self._outline, self._spec = outline, spec
        by_inputs, targeted = _split_by_inputs(outline), select_projections(outline.projections, spec.settings)
        firsts = {p.stack_under(spec.settings): p for p in reversed(targeted)}
        self._stacks = [p for stack, p in firsts.items() if stack]
        """One projection for each factor that experts share."""
        self._shapes = Counter(
            (
                p.layer,
                p.expert is not None,
                p.target in by_inputs if p.expert is None else p.writes_hidden,
                p.out_features,
                p.in_features,
                p.rank_under(spec.settings),
            )
            for p in targeted
        )

    def state_bytes(self, place: Place) -> int:
        """What it counts towards `device_bytes`: weights, Adam's moments, gradients, and PiSSA's start and terms."""
        spec = self._spec
        copies = len(spec.kinds) + GRADIENTS + (spec.terms if spec.terms > 1 else 0)
        return 4 * copies * sum(rank * features for rank, features in self._features(place).items())

    def decomposition_bytes(self, place: Place) -> int:
        """What all adapters of this shape and start share."""
        if self._spec.init == "lora":
            return 0
        return 4 * sum(max(rank, DECOMPOSED_RANK) * features for rank, features in self._features(place).items())

    def _features(self, place: Place) -> Counter[int]:
        """By the adapter's rank: the inputs and outputs of this rank's slices. One of the two is never divided."""
        layout, layers = place.layout, place.layers(self._outline.num_layers)
        features: Counter[int] = Counter()
        for (layer, routed, splits_inputs, outputs, inputs, rank), count in self._shapes.items():
            if layer in layers or (layer is None and place.last_stage):
                divided, whole = (inputs, outputs) if splits_inputs else (outputs, inputs)
                pieces, held = (layout.etp, count // layout.ep) if routed else (layout.tp, count)
                features[rank] += held * (-(-divided // pieces) + (0 if routed and self._stacks else whole))
        for p in self._stacks:
            if p.layer in layers:
                features[p.rank_under(self._spec.settings)] += p.out_features if p.writes_hidden else p.in_features
        return features


def _split_by_inputs(outline: Outline) -> set[str]:
    if not isinstance(outline, Architecture):
        return set()
    sites = local_sites(outline, Place.of(Layout(), 0)).values()
    return {site.shards[0].projections[0].target for site in sites if site.splits_inputs}
