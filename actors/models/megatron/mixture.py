"""The mixture-of-experts block that we use in the place of Megatron's.

Megatron's loops over experts, reads the device several times a layer and sums with atomics, unless Transformer Engine
is installed. It also could not tell an expert whose rows it gets.
"""

import functools

import torch.nn.functional as F
from torch import Tensor, nn

from pissa_serve.actors.kernels.cpu_products import frozen_linear
from pissa_serve.actors.kernels.experts import experts_linear
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt, Batch
from pissa_serve.actors.models.description.feed_forward import Experts
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.megatron.dispatch import visit_experts
from pissa_serve.actors.models.megatron.mlp import GatedMlp
from pissa_serve.actors.models.megatron.parts import Parts
from pissa_serve.actors.models.megatron.router import Router
from pissa_serve.actors.models.megatron.weights import rows_of


class Mixture(nn.Module):
    def __init__(self, experts: Experts, layer: int, parts: Parts) -> None:
        super().__init__()
        self._experts, self._layer, self._groups = experts, layer, parts.groups
        hidden, own = parts.architecture.decoder.hidden_size, parts.groups.place.experts(experts.count)
        self.router = Router(experts, parts)
        self._gate_up_site, self.gate_up = parts.experts("gate_up_proj" if experts.interleaved else "gate_proj")
        self._down_site, self.down = parts.experts("down_proj")
        self.gate_up_bias = self.down_bias = None
        if experts.biases:
            outputs = self._gate_up_site.shards[0].outputs
            regions = [rows_of(own, outputs)]
            self.gate_up_bias = parts.vector("experts.gate_up_proj_bias", len(own), len(outputs), regions=regions)
            if parts.groups.place.etp == 0:  # the results of an expert's pieces are summed
                self.down_bias = parts.vector("experts.down_proj_bias", len(own), hidden, regions=[rows_of(own)])
        self.shared = GatedMlp(experts.shared, parts.within(experts.shared.name)) if experts.shared else None
        self.shared_gate = parts.vector("shared_expert_gate.weight", 1, hidden) if experts.shared_gate else None

    def forward(self, rows: Tensor, batch: Batch) -> Tensor:
        """[this rank's share of the tokens, hidden]"""
        owners, tp, run = batch.owners, self._groups.tp, functools.partial(self._run, batch.adapt)
        weights, chosen = self.router(rows, None if batch.replayed is None else batch.replayed[:, self._layer])
        if batch.visited is not None:
            batch.visited[self._layer] = chosen
        row_owners = owners.row_owners.chunk(tp.size())[tp.rank()]
        results = visit_experts(rows, chosen, row_owners, owners.owners, len(self.down), self._groups, run)
        output: Tensor = (results * weights[:, :, None]).sum(1)
        if self.shared is not None:
            shared = self.shared(rows, batch)
            if self.shared_gate is not None:
                shared = shared * frozen_linear(rows, self.shared_gate).sigmoid()
            output = output + shared
        return output

    def _run(self, adapt: Adapt | None, rows: Tensor, groups: RowGroups) -> Tensor:
        def project(site: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
            y = experts_linear(x, weights, groups)
            if bias is not None:
                y = y + bias.index_select(0, groups.row_experts)
            return y if adapt is None else adapt(site, x, y, groups)

        activated = self._activate(project(self._gate_up_site, rows, self.gate_up, self.gate_up_bias))
        return project(self._down_site, activated, self.down, self.down_bias)

    def _activate(self, features: Tensor) -> Tensor:
        experts, half = self._experts, features.shape[1] // 2
        gate, up = features.unflatten(1, (half, 2)).unbind(2) if experts.interleaved else features.chunk(2, 1)
        if experts.clamped is None:
            return F.silu(gate) * up
        gate, up = gate.clamp(max=experts.clamped.limit), up.clamp(-experts.clamped.limit, experts.clamped.limit)
        return gate * (gate * experts.clamped.sharpness).sigmoid() * (up + 1)
