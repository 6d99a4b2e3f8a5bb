"""Fill a stage's parameters from a checkpoint, reading only this rank's slices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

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
        value, row = torch.empty(self.shape, dtype=self.parameter.dtype, device=device), 0
        for name, region in self.regions:
            piece = weights.read(name, region)
            target = value[row : row + len(piece)].copy_(piece)
            if len(piece) and not all(extreme.isfinite() for extreme in target.aminmax()):
                raise ModelError(
                    f"{name} holds values that are not finite in {str(value.dtype).removeprefix('torch.')}."
                )
            row += len(piece)
        value[row:] = 0
        self.parameter.data = value

    def unload(self) -> None:
        self.parameter.data = self.parameter.new_empty(0)


def bind(parameter: nn.Parameter, name: str, rows: range | None = None) -> Binding:
    return Binding(parameter, [(name, () if rows is None else (slice(rows.start, rows.stop),))], parameter.shape)


def bind_site(parameter: nn.Parameter, site: Site) -> Binding:
    regions = [(s.projection.stored.tensor, s.projection.stored.region(s.outputs, s.inputs)) for s in site.shards]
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
        yield bind(layer.mlp.router.weight, architecture.routers[number])
        if layer.mlp.use_shared_expert:
            yield bind(layer.mlp.shared_experts.gate_weight, f"{prefix}.mlp.shared_expert_gate.weight")
    for linear in linears:
        for weight, site in linear.weights():
            yield bind_site(weight, site)
        bias = getattr(linear.module, "bias", None)
        if isinstance(bias, nn.Parameter) and bias.numel():
            # Megatron gives biases to more layers than a family may have them in; those are zero.
            biased = [s for s in linear.sites[0].shards if s.projection.target in config.biased]
            regions = [(f"{s.projection.name}.bias", (slice(s.outputs.start, s.outputs.stop),)) for s in biased]
            yield Binding(bias, regions, bias.shape)
