"""Megatron's parallel linears, opened to adapters."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.geometry import Site


class AdaptedLinear(nn.Module):
    """An adapter joins its base product before the tensor-parallel collective, so it costs no traffic of its own.

    To get in between, this takes the collectives over from the linear, as Megatron does for shared experts.
    """

    def __init__(self, product: Any, site: Site, tp: ProcessGroup, late_bias: nn.Parameter | None) -> None:
        super().__init__()
        self.product, self.site, self.late_bias, self._tp = product, site, late_bias, tp
        keep_local(product)

    def forward(self, rows: Tensor, batch: Batch) -> Tensor:
        """It takes all tokens. Where the site splits its inputs, it gives this rank's share of them."""
        output: Tensor = self.product(rows)[0]
        if batch.adapt is not None:
            output = batch.adapt(self.site, rows, output, batch.owners)
        if self.site.splits_inputs and self._tp.size() > 1:
            output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output, group=self._tp)
        return output if self.late_bias is None else output + self.late_bias


def keep_local(linear: Any) -> None:
    """Make a parallel linear compute its local product and no collective."""
    if hasattr(linear, "parallel_mode"):  # Transformer Engine
        linear.parallel_mode = None
    else:
        linear.explicit_expert_comm = True


def gather_rows(rows: Tensor, tp: ProcessGroup) -> Tensor:
    """All rows from each rank's share of them. Backward, the ranks' partial gradients are summed."""
    gathered: Tensor = tensor_parallel.gather_from_sequence_parallel_region(rows, group=tp) if tp.size() > 1 else rows
    return gathered
