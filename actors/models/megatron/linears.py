"""Pair Megatron's linear modules with the sites that they compute."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from pissa_serve.actors.models.decoder_config import DecoderConfig
from pissa_serve.actors.models.geometry import Site


@dataclass(frozen=True)
class Linear:
    module: Any
    sites: tuple[Site, ...]
    """One, or one for each local expert of a grouped linear."""
    first_expert: int | None = None
    """For routed experts, the first site's position among the rank's experts."""

    def weights(self) -> Iterator[tuple[nn.Parameter, Site]]:
        grouped = hasattr(self.module, "weight0")
        for index, site in enumerate(self.sites):
            yield getattr(self.module, f"weight{index}" if grouped else "weight"), site


def layer_linears(layer: Any, config: DecoderConfig, sites: Mapping[str, Site]) -> list[Linear]:
    number = layer.layer_number - 1
    prefix = f"model.layers.{number}"
    linears = [
        Linear(layer.self_attention.linear_qkv, (sites[f"{prefix}.self_attn.q_proj"],)),
        Linear(layer.self_attention.linear_proj, (sites[f"{prefix}.self_attn.o_proj"],)),
    ]

    def add_mlp(mlp: Any, paths: list[str], first_expert: int | None = None) -> None:
        for module, target in ((mlp.linear_fc1, "gate_proj"), (mlp.linear_fc2, "down_proj")):
            linears.append(Linear(module, tuple(sites[f"{path}.{target}"] for path in paths), first_expert))

    if config.experts is None or not config.has_experts(number):
        add_mlp(layer.mlp, [f"{prefix}.mlp"])
        return linears
    if config.experts.shared_width:
        add_mlp(layer.mlp.shared_experts, [f"{prefix}.mlp.shared_expert"])
    paths = [f"{prefix}.{config.experts.block}.experts.{expert}" for expert in layer.mlp.local_expert_indices]
    if hasattr(layer.mlp.experts, "local_experts"):
        for index, expert in enumerate(layer.mlp.experts.local_experts):
            add_mlp(expert, [paths[index]], index)
    else:
        add_mlp(layer.mlp.experts, paths, 0)
    return linears
