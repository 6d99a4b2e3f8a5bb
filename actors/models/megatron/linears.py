"""Pair Megatron's linear modules with the sites that they compute."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.megatron.mixture import Mixture


@dataclass(frozen=True)
class Linear:
    module: Any
    site: Site


def layer_linears(layer: Any, sites: Mapping[str, Site]) -> list[Linear]:
    """All but the routed experts, which are no modules of Megatron's."""
    prefix = f"model.layers.{layer.layer_number - 1}"
    modules = {
        "self_attn.q_proj": layer.self_attention.linear_qkv,
        "self_attn.o_proj": layer.self_attention.linear_proj,
    }
    mlp, path = (layer.mlp.shared, "mlp.shared_expert") if isinstance(layer.mlp, Mixture) else (layer.mlp, "mlp")
    if mlp is not None:
        modules |= {f"{path}.gate_proj": mlp.linear_fc1, f"{path}.down_proj": mlp.linear_fc2}
    return [Linear(module, sites[f"{prefix}.{name}"]) for name, module in modules.items()]
