"""Open each linear of a layer to adapters, and follow each row's owner through the expert dispatch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup

from pissa_serve.actors.models.batch import Batch, Run, runs_of
from pissa_serve.actors.models.megatron.linears import Linear


class LayerHooks:
    """An adapter joins its base product before the tensor-parallel collective, so it costs no traffic of its own.

    To get in between, the hooks take the collectives over from the linears, as Megatron does for shared experts.
    """

    def __init__(self, layer: Any, linears: Sequence[Linear], tp: ProcessGroup) -> None:
        self.batch: Batch
        self._tp = tp
        self._expert_runs: list[list[Run]] = []
        self._expert_starts: list[int] = []
        self._owners: Tensor | None = None
        for linear in linears:
            linear.module.register_forward_hook(functools.partial(self._after_product, linear))
            if linear.first_expert is None and tp.size() > 1:
                keep_local(linear.module)
                if not linear.sites[0].splits_inputs:
                    linear.module.register_forward_pre_hook(self._gather_rows)
        if any(linear.first_expert is not None for linear in linears):
            layer.mlp.router.register_forward_hook(functools.partial(self._dispatch_owners, layer.mlp.token_dispatcher))
            layer.mlp.experts.register_forward_pre_hook(self._find_expert_runs)

    def _gather_rows(self, _module: Any, args: tuple[Tensor]) -> Tensor:
        return gather_rows(args[0], self._tp)

    def _after_product(
        self, linear: Linear, _module: Any, args: tuple[Any, ...], result: tuple[Tensor, Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        output, bias = result
        if self.batch.adapt is not None:
            if linear.first_expert is None:
                spans = [(linear.sites[0], run) for run in self.batch.runs]
            else:
                offset = self._expert_starts[linear.first_expert]
                spans = [
                    (site, Run(run.start - offset, run.stop - offset, run.owner))
                    for expert, site in enumerate(linear.sites, linear.first_expert)
                    for run in self._expert_runs[expert]
                ]
            output = self.batch.adapt(args[0], output, spans)
        if linear.first_expert is None and linear.sites[0].splits_inputs and self._tp.size() > 1:
            output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output, group=self._tp)
        return output, bias

    def _dispatch_owners(self, dispatcher: Any, _router: Any, _args: Any, routing: tuple[Tensor, Tensor]) -> None:
        """Send the owners along the rows' own route, just ahead of the rows, so that they arrive in the same order."""
        self._owners = None
        if self.batch.adapt is None or not self.batch.mixed:
            return
        probabilities, routing_map = routing
        owners = torch.cat([torch.full((run.stop - run.start, 1), float(run.owner)) for run in self.batch.runs])
        owners = owners.chunk(self._tp.size())[self._tp.rank()].to(routing_map.device)
        with torch.no_grad():
            sent = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(owners, routing_map, probabilities))
            self._owners = dispatcher.dispatch_postprocess(*sent)[0].flatten().long().cpu()

    def _find_expert_runs(self, _experts: Any, args: tuple[Any, ...]) -> None:
        self._expert_runs, self._expert_starts, start = [], [], 0
        for count in args[1].tolist():
            if self._owners is None:
                runs = [Run(start, start + count, 0)] if count else []
            else:
                owners, lengths = self._owners[start : start + count].unique_consecutive(return_counts=True)
                runs = runs_of(owners.tolist(), lengths.tolist(), start)
            self._expert_runs.append(runs)
            self._expert_starts.append(start)
            start += count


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
