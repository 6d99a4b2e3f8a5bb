"""Build a new tenant's tensors: fresh, from a checkpoint, from a PEFT adapter, or frozen from another tenant."""

import functools
import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

from pissa_serve.actors.adapters.flat_layout import FlatLayout
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.adapters.state import AdapterState, inventory
from pissa_serve.actors.formats.checkpoint import CheckpointReader, Factors
from pissa_serve.actors.formats.projection import HEAD, Projection
from pissa_serve.actors.pissa.cache import PissaCache

State = dict[str, Tensor]


def blank(spec: AdapterSpec, layout: FlatLayout, device: torch.device) -> State:
    return {name: torch.zeros(shape, device=device) for name, shape in inventory(spec, layout.size, False).items()}


def fill(flat: Tensor, layout: FlatLayout, factors: Callable[[Projection], Factors]) -> None:
    """Copy this rank's parts of whole factors into a flat buffer."""
    for _, shard, *views in layout.factors(flat):
        for view, piece in zip(views, shard.cut(*factors(shard.projection)), strict=True):
            view.copy_(piece)


def fresh(spec: AdapterSpec, layout: FlatLayout, device: torch.device, cache: PissaCache) -> State:
    """The output head always starts as plain LoRA, which for a PiSSA tenant means starting factors of zero."""
    state = blank(spec, layout, device)
    plain = []
    for _, shard, a, b in layout.factors(state["weight"]):
        if spec.init == "pissa" and shard.projection.name != HEAD:
            cache.copy_into(shard.projection, spec.settings.scale, a, b)
        else:
            plain.append((shard, a))
    if "start" in state:
        state["start"].copy_(state["weight"])
    for shard, a in plain:
        a.copy_(random_a(shard.projection, len(a), spec.seed)[:, shard.inputs.start : shard.inputs.stop])
    return state


def random_a(projection: Projection, rank: int, seed: int) -> Tensor:
    """Uniform within ±1/√in, as in PEFT. Each projection has its own stream, so layout and targets do not matter."""
    digest = hashlib.sha256(f"{seed}/{projection.name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
    bound = projection.in_features**-0.5
    return torch.empty(rank, projection.in_features).uniform_(-bound, bound, generator=generator)


def from_checkpoint(
    spec: AdapterSpec, layout: FlatLayout, device: torch.device, reader: CheckpointReader, optimizer: bool
) -> State:
    state, index = blank(spec, layout, device), reader.index
    kinds = [kind for kind in index.kinds if optimizer or kind in ("weight", "start")]
    for kind in kinds:
        flat = state.setdefault(kind, torch.zeros(layout.size, device=device))
        fill(flat, layout, functools.partial(reader.read, kind=kind))
    if index.start_is_weight:
        state["start"].copy_(state["weight"])
    if optimizer:
        state["step"].fill_(index.step)
    return state


def frozen(tenant: AdapterState, layout: FlatLayout) -> State:
    """The tenant's present update as a plain LoRA, which is all that sampling needs."""
    flat = tenant.tensors["weight"].new_zeros(layout.size)
    for site, slot in layout.slots.items():
        for view, factor in zip(slot.views(flat), tenant.low_rank(site), strict=True):
            view.copy_(factor)
    return {"weight": flat}
