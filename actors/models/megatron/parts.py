"""Make the parameters of a layer's blocks, and note which tensors of the checkpoint fill them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.layouts import share
from pissa_serve.actors.models.megatron.linears import AdaptedLinear
from pissa_serve.actors.models.megatron.norms import RMSNorm
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.models.megatron.weights import Binding, Piece, Region, bind, bind_site, rows_of


@dataclass(frozen=True)
class Modules:
    """What the `kernels` setting chooses. None fuses a norm with a linear, so adapters always see the same inputs."""

    norm: Any
    column: Any
    row: Any


@dataclass(frozen=True)
class Parts:
    """Names are relative to `path`, which lies within the decoder."""

    architecture: Architecture
    sites: Mapping[str, Site]
    groups: Groups
    modules: Modules
    config: Any
    """Megatron's."""
    path: str
    bindings: list[Binding] = field(default_factory=list)

    def within(self, name: str) -> "Parts":
        return replace(self, path=f"{self.path}.{name}")

    def share(self, count: int, size: int = 1, rank: int | None = None) -> range:
        """A tensor-parallel rank's features, by default this rank's, of so many heads of this size."""
        heads = share(count, self.groups.tp.size(), self.groups.tp.rank() if rank is None else rank)
        return range(heads.start * size, heads.stop * size)

    def linear(self, name: str) -> AdaptedLinear:
        """The site whose first projection has this name, with whichever biases the architecture has found."""
        site, tp = self.sites[f"{self.path}.{name}"], self.groups.tp
        first, vectors = site.shards[0].projections[0], self.architecture.vectors
        biases = [vectors.get(f"{self.path}.{shard.projections[0].target}.bias") for shard in site.shards]
        common = {"config": self.config, "init_method": self.config.init_method, "is_expert": False, "tp_group": tp}
        late_bias = None
        if site.splits_inputs:
            sizes = first.in_features, first.out_features
            product = self.modules.row(*sizes, bias=False, input_is_parallel=True, skip_bias_add=True, **common)
            if biases[0]:
                late_bias = self.vector(f"{name}.bias", first.out_features)
        else:
            sizes = first.in_features, tp.size() * sum(shard.width for shard in site.shards)
            product = self.modules.column(*sizes, bias=any(biases), gather_output=False, skip_bias_add=False, **common)
            if any(biases):
                pairs = zip(biases, site.shards, strict=True)
                pieces = [Piece(bias, rows_of(shard.outputs), shard.width) for bias, shard in pairs]
                self.bindings.append(Binding(product.bias, pieces, product.bias.shape))
        self.bindings.append(bind_site(product.weight, site))
        return AdaptedLinear(product, site, tp, late_bias)

    def experts(self, name: str) -> tuple[Site, nn.Parameter]:
        """The site of this rank's routed experts, and its weights [experts, out, in]."""
        site = self.sites[f"{self.path}.experts.{name}"]
        weights = self._empty((site.experts, sum(shard.width for shard in site.shards), len(site.shards[0].inputs)))
        self.bindings.append(bind_site(weights, site))
        return site, weights

    def norm(self, name: str, size: int, eps: float | None = None) -> Any:
        norm = self.modules.norm(config=self.config, hidden_size=size, eps=eps or self.config.layernorm_epsilon)
        self.bindings.append(bind(norm.weight, self.architecture.vectors[f"{self.path}.{name}.weight"]))
        return norm

    def plain_norm(self, name: str, size: int) -> RMSNorm:
        """One that multiplies by its weight as stored, whatever the model's other norms do."""
        norm: RMSNorm = replace(self, modules=replace(self.modules, norm=RMSNorm)).norm(name, size)
        norm.zero_centred = False
        return norm

    def vector(self, name: str, *shape: int, regions: Sequence[Region] = ((),), wide: bool = False) -> nn.Parameter:
        """These regions of a tensor, one below the other. `wide` keeps it in fp32."""
        parameter, tensor = self._empty(shape, wide), self.architecture.vectors[f"{self.path}.{name}"]
        self.bindings.append(Binding(parameter, [Piece(tensor, region) for region in regions], parameter.shape))
        return parameter

    def _empty(self, shape: Sequence[int], wide: bool = False) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=torch.float32 if wide else self.config.params_dtype))
