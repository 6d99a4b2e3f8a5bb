"""Fill a stage's parameters from a checkpoint, reading only this rank's slices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pissa_serve.actors.formats.tensor_reader import is_finite
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.megatron.linears import Linear
from pissa_serve.clients.errors import ModelError

Region = tuple[int | slice, ...]


class Weights(Protocol):
    def read(self, name: str, region: Region = ()) -> Tensor: ...


@dataclass(frozen=True)
class Binding:
    """A parameter, and the regions of checkpoint tensors that fill it from its first row on. Other rows are zero."""

    parameter: nn.Parameter
    regions: Sequence[tuple[str, Region]]
    shape: torch.Size

    def load(self, weights: Weights, device: torch.device) -> None:
        """The rows of several experts follow each other."""
        value = torch.empty(self.shape, dtype=self.parameter.dtype, device=device)
        rows, start, filled = value.flatten(0, 1) if value.ndim == 3 else value, 0, []
        for name, region in self.regions:
            piece = weights.read(name, region)
            filled.append((name, rows[start : start + len(piece)].copy_(piece)))
            start += len(piece)
        rows[start:] = 0
        if not is_finite(value):
            name = next(name for name, piece in filled if not is_finite(piece))
            raise ModelError(f"{name} holds values that are not finite in {str(value.dtype).removeprefix('torch.')}.")
        self.parameter.data = value

    def unload(self) -> None:
        self.parameter.data = self.parameter.new_empty(0)


def bind(parameter: nn.Parameter, name: str, rows: range | None = None) -> Binding:
    return Binding(parameter, [(name, () if rows is None else (slice(rows.start, rows.stop),))], parameter.shape)


def bind_site(parameter: nn.Parameter, site: Site) -> Binding:
    stored = [(shard, shard.projections[expert].stored) for expert in range(site.experts) for shard in site.shards]
    regions = [(each.tensor, each.region(shard.outputs, shard.inputs)) for shard, each in stored]
    return Binding(parameter, regions, parameter.shape)


def layer_bindings(layer: Any, linears: Sequence[Linear], architecture: Architecture) -> Iterator[Binding]:
    config, number = architecture.config, layer.layer_number - 1
    prefix = f"model.layers.{number}"
    yield bind(layer.input_layernorm.weight, f"{prefix}.input_layernorm.weight")
    yield bind(layer.pre_mlp_layernorm.weight, f"{prefix}.post_attention_layernorm.weight")
    if config.qk_norm:
        yield bind(layer.self_attention.q_layernorm.weight, f"{prefix}.self_attn.q_norm.weight")
        yield bind(layer.self_attention.k_layernorm.weight, f"{prefix}.self_attn.k_norm.weight")
    if number in architecture.routers:
        mixture = layer.mlp
        yield bind(mixture.router, architecture.routers[number])
        yield from map(bind_site, (mixture.gate_up, mixture.down), mixture.sites)
        if mixture.shared is not None:
            yield bind(mixture.shared_gate, f"{prefix}.mlp.shared_expert_gate.weight")
    for linear in linears:
        yield bind_site(linear.module.weight, linear.site)
        bias = getattr(linear.module, "bias", None)
        if isinstance(bias, nn.Parameter) and bias.numel():
            # Megatron gives biases to more layers than a family may have them in; those are zero.
            biased = [s for s in linear.site.shards if s.projections[0].target in config.biased]
            regions = [(f"{s.projections[0].name}.bias", (slice(s.outputs.start, s.outputs.stop),)) for s in biased]
            yield Binding(bias, regions, bias.shape)
