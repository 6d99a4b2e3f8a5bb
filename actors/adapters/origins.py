"""Build a new adapter's tensors: fresh, from a checkpoint or from a PEFT adapter.

They are put together in host memory, projection by projection, and go to the device as whole buffers.
"""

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
from pissa_serve.clients.schemas.lora import LoraSettings

Tensors = dict[str, Tensor]
"""Those of an adapter's tensors that are not zero."""


def on_device(given: Tensors, spec: AdapterSpec, layout: FlatLayout, frozen: bool, device: torch.device) -> Tensors:
    shapes = inventory(spec, layout.size, False)
    if frozen:
        unused = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
        return {"weight": AdapterState(spec, layout, unused | given).frozen_copy()["weight"].to(device)}
    zeros = {name: torch.zeros(shape, device=device) for name, shape in shapes.items() if name not in given}
    return zeros | {name: tensor.to(device) for name, tensor in given.items()}


def filled(layout: FlatLayout, factors: Callable[[Projection], Factors]) -> Tensor:
    """A flat buffer with this rank's parts of whole factors."""
    flat = torch.zeros(layout.size)
    for projection, shard, *views in layout.factors(flat):
        for view, piece in zip(views, shard.cut(*factors(projection)), strict=True):
            view.copy_(piece)
    return flat


def fresh(spec: AdapterSpec, layout: FlatLayout, decomposed: Callable[[Projection], Factors] | None = None) -> Tensors:
    """`decomposed` gives this rank's slices of a start from the base's singular vectors, at scale 1.

    The output head always starts as plain LoRA, which for a PiSSA adapter means starting factors of zero.
    """
    weight, plain = torch.zeros(layout.size), []
    to_scale = spec.settings.scale**-0.5 if spec.init == "pissa" else 1.0
    for projection, shard, a, b in layout.factors(weight):
        if decomposed and projection.name != HEAD:
            for view, factor in zip((a, b), decomposed(projection), strict=True):
                view.copy_(factor).mul_(to_scale)
        else:
            plain.append((projection, shard.inputs, a))
    tensors = {"weight": weight, "start": weight.clone()} if spec.init == "pissa" else {"weight": weight}
    for projection, inputs, a in plain:
        a.copy_(random_a(projection, spec.settings, spec.seed)[:, inputs.start : inputs.stop])
    return tensors


def random_a(projection: Projection, settings: LoraSettings, seed: int) -> Tensor:
    """Uniform within ±1/√in, as in PEFT. Each A has its own stream, so layout and targets do not matter."""
    rank, (owner, _) = projection.rank_under(settings), projection.factor_owners(settings)
    digest = hashlib.sha256(f"{seed}/{owner}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
    bound = projection.in_features**-0.5
    return torch.empty(rank, projection.in_features).uniform_(-bound, bound, generator=generator)


def from_checkpoint(layout: FlatLayout, reader: CheckpointReader, optimizer: bool) -> Tensors:
    index = reader.index
    kinds = [kind for kind in index.kinds if optimizer or kind in ("weight", "start")]
    tensors: Tensors = {kind: filled(layout, functools.partial(reader.read, kind=kind)) for kind in kinds}
    if index.start_is_weight:
        tensors["start"] = tensors["weight"].clone()
    step = index.step if optimizer else 0
    tensors["step"] = torch.tensor(float(step))
    tensors["earlier_steps"] = torch.tensor(float(min(index.earlier_steps + index.step - step, 2**24)))
    return tensors
