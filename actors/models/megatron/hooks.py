"""Open each linear of a layer to adapters."""

import functools
from collections.abc import Sequence
from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup

from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.megatron.linears import Linear


class LayerHooks:
    """An adapter joins its base product before the tensor-parallel collective, so it costs no traffic of its own.

    To get in between, the hooks take the collectives over from the linears, as Megatron does for shared experts.
    """

    batch: Batch
    """Set for the time of a forward pass."""

    def __init__(self, linears: Sequence[Linear], tp: ProcessGroup) -> None:
        self._tp = tp
        for linear in linears:
            linear.module.register_forward_hook(functools.partial(self._after_product, linear.site))
            keep_local(linear.module)
            if tp.size() > 1 and not linear.site.splits_inputs:
                linear.module.register_forward_pre_hook(self._gather_rows)

    def _gather_rows(self, _module: Any, args: tuple[Tensor]) -> Tensor:
        return gather_rows(args[0], self._tp)

    def _after_product(
        self, site: Site, _module: Any, args: tuple[Any, ...], result: tuple[Tensor, Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        output, bias = result
        if self.batch.adapt is not None:
            output = self.batch.adapt(site, args[0], output, self.batch.owners)
        if site.splits_inputs and self._tp.size() > 1:
            output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output, group=self._tp)
        return output, bias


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
