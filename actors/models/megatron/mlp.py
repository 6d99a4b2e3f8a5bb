"""A gated MLP, on one rank's features."""

import torch.nn.functional as F
from torch import Tensor, nn

from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.description.feed_forward import Mlp
from pissa_serve.actors.models.megatron.linears import gather_rows
from pissa_serve.actors.models.megatron.parts import Parts
from pissa_serve.actors.models.megatron.regroup import Regroup


class GatedMlp(nn.Module):
    def __init__(self, mlp: Mlp, parts: Parts) -> None:
        super().__init__()
        self._activation, self._tp = mlp.activation, parts.groups.tp

        def wanted(rank: int) -> list[tuple[int, range]]:
            own = parts.share(mlp.width, rank=rank)
            return [(0, own), (0, range(mlp.width + own.start, mlp.width + own.stop)) if mlp.fused else (1, own)]

        self.gate_up, self.down = parts.linear("gate_up_proj" if mlp.fused else "gate_proj"), parts.linear("down_proj")
        self._regroup = Regroup(self.gate_up.site, wanted, parts.groups)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        gate, up = self._regroup(self.gate_up(gather_rows(hidden, self._tp), batch)).chunk(2, 1)
        opened = F.silu(gate) if self._activation == "silu" else F.gelu(gate, approximate="tanh")
        output: Tensor = self.down(opened * up, batch)
        return output
