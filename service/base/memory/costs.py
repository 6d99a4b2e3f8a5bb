"""What a rank holds: once, for each token, and for each adapter."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models import footprint
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.chunks import chunk_rows
from pissa_serve.actors.models.layouts import Place
from pissa_serve.actors.models.stage import Outline
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.layout import Layout

GPU_RUNTIME_BYTES = 2**30
"""Assumed for CUDA's context, the libraries' workspaces and NCCL's buffers."""
CPU_RUNTIME_BYTES = 450 * 2**20
"""A process that has imported the rank's code and run a pass."""
CPU_PASS_FACTORS = {4: 1.35, 2: 1.65}
"""What a pass takes of the host, over its tensors, by the base's bytes for a number. They are fitted to measurements.

The allocator leaves gaps, and in 16 bits some products and attention are widened to fp32.
"""
WHOLE_CACHE_COPIES = 3
"""transformers' cache is padded, and exists twice while its sequences are rearranged."""


@dataclass(frozen=True)
class Base:
    """A frozen model as a pool holds it: in floats, however it is stored."""

    outline: Outline
    dtype: DType
    elements: int | None = None
    """All parameters of a model that transformers runs. Default: those of its projections, which are fewer."""
    experts_per_token: int = 1
    """For a model that transformers runs."""

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class Costs:
    """In bytes, on the first rank of one pipeline stage. The stage's other ranks hold no more."""

    place: Place
    runtime: int
    base: int
    activations_per_token: int
    cache_per_token: int
    logits_per_row: int
    logit_rows: int
    reused_per_token: int
    """So much of the activations' memory is free while the logits exist."""

    def activations(self, tokens: int) -> int:
        logits = min(tokens, self.logit_rows) * self.logits_per_row
        return tokens * self.activations_per_token + max(0, logits - tokens * self.reused_per_token)


def stage_costs(base: Base, layout: Layout, on_gpu: bool, recompute: bool) -> list[Costs]:
    outline, item = base.outline, base.item_bytes
    runtime, costs = GPU_RUNTIME_BYTES if on_gpu else CPU_RUNTIME_BYTES, []
    for place in (Place.of(layout, first) for first in range(0, layout.ranks, layout.ranks // layout.pp)):
        if isinstance(outline, Architecture):
            elements = footprint.base_elements(outline, place)
            activations = footprint.activation_bytes_per_token(outline, place, item, recompute)
            cache = footprint.cache_bytes_per_token(outline, place, item)
            reused = footprint.backward_bytes_per_token(outline, place, item, recompute) if on_gpu else 0
        else:
            elements = base.elements or sum(p.out_features * p.in_features for p in outline.projections)
            activations, cache, reused = _whole_activations(base, recompute), _whole_cache(base), 0
        # The head keeps a chunk of logits in fp32, and in a 16-bit model their gradient in that dtype too.
        logits = (4 + item % 4) * outline.vocab_size // layout.tp * place.last_stage
        rows = chunk_rows(outline.vocab_size, layout.tp, on_gpu)
        if not on_gpu:
            activations, logits = (int(CPU_PASS_FACTORS[item] * size) for size in (activations, logits))
        costs.append(Costs(place, runtime, item * elements, activations, cache, logits, rows, reused))
    return costs


def _whole_activations(base: Base, recompute: bool) -> int:
    """From the projections alone: each keeps its input, and what follows it keeps about two copies of its output."""
    layers: Counter[int | None] = Counter()
    hidden = base.outline.projections[-1].in_features
    for p in _in_layers(base.outline.projections):
        visits = 1 if p.expert is None else base.experts_per_token
        layers[p.layer] += visits * base.item_bytes * (p.in_features + 2 * p.out_features)
    kept = len(layers) * base.item_bytes * hidden if recompute else layers.total()
    return kept + 2 * max(layers.values())


def _whole_cache(base: Base) -> int:
    """A model whose keys and values have no projections of their own is taken to cache them at its full width."""
    outline = base.outline
    features = sum(p.out_features for p in _in_layers(outline.projections) if p.target in ("k_proj", "v_proj"))
    features = features or 2 * outline.num_layers * outline.projections[-1].in_features
    return WHOLE_CACHE_COPIES * base.item_bytes * features


def _in_layers(projections: Sequence[Projection]) -> list[Projection]:
    """The first expert stands for all."""
    return [p for p in projections if p.layer is not None and not p.expert]
