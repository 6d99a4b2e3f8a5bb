"""The mixture-of-experts block that we hand to Megatron in the place of its own.

Megatron's loops over experts, reads the device several times a layer and sums with atomics, unless Transformer Engine
is installed. It also could not tell an expert whose rows it gets.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from pissa_serve.actors.kernels.cpu_products import frozen_linear
from pissa_serve.actors.kernels.experts import experts_linear
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.decoder_config import Experts
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.megatron.dispatch import visit_experts
from pissa_serve.actors.models.megatron.process_groups import Groups


class Mixture(nn.Module):
    """There is no auxiliary loss, bias update or token dropping: each would couple the adapters in a pass."""

    batch: Batch
    """Set for the time of a forward pass."""
    sites: tuple[Site, Site]
    """Of `gate_up` and `down`."""

    def __init__(self, config: Any, experts: Experts, groups: Groups, linears: Any) -> None:
        super().__init__()
        self._experts, self._groups = experts, groups
        hidden, count, width = config.hidden_size, experts.count // groups.ep.size(), experts.width // groups.etp.size()

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

        self.router = weight(experts.count, hidden)
        self.gate_up, self.down = weight(count, 2 * width, hidden), weight(count, hidden, width)
        self.shared = None
        if experts.shared_width:
            narrowed = copy.copy(config)
            narrowed.ffn_hidden_size = experts.shared_width
            self.shared = MLP(narrowed, linears, ffn_hidden_size=experts.shared_width, tp_group=groups.tp)
            self.shared_gate = weight(1, hidden)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        """[this rank's share of the tokens, 1, hidden]"""
        rows, owners, tp = hidden_states.squeeze(1), self.batch.owners, self._groups.tp
        weights, chosen = self._route(rows)
        row_owners = owners.row_owners.chunk(tp.size())[tp.rank()]
        results = visit_experts(rows, chosen, row_owners, owners.owners, len(self.down), self._groups, self._run)
        output = (results * weights[:, :, None]).sum(1, keepdim=True)
        if self.shared is not None:
            output = output + self.shared(hidden_states)[0] * frozen_linear(hidden_states, self.shared_gate).sigmoid()
        return output, None

    def _route(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, both [tokens, k]."""
        logits = frozen_linear(rows, self.router).float()
        if self._experts.renormalize:
            best, chosen = logits.topk(self._experts.top_k)
            weights = best.softmax(1)
        else:
            weights, chosen = logits.softmax(1).topk(self._experts.top_k)
        return weights.to(rows.dtype), chosen

    def _run(self, rows: Tensor, groups: RowGroups) -> Tensor:
        def project(site: Site, x: Tensor, weights: Tensor) -> Tensor:
            y = experts_linear(x, weights, groups)
            return y if self.batch.adapt is None else self.batch.adapt(site, x, y, groups)

        gate, up = project(self.sites[0], rows, self.gate_up).chunk(2, 1)
        return project(self.sites[1], F.silu(gate) * up, self.down)
