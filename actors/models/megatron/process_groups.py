"""Megatron's process groups, as one value that is passed around."""

import functools
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup

from pissa_serve.actors.distributed.timeout import collective_timeout
from pissa_serve.actors.models import megatron  # noqa: F401  (prepares the process for Megatron)
from pissa_serve.actors.models.layouts import Place
from pissa_serve.clients.schemas.layout import Layout


@dataclass(frozen=True)
class Groups:
    place: Place
    device: torch.device
    tp: ProcessGroup
    pp: ProcessGroup
    dp: ProcessGroup
    etp: ProcessGroup
    ep: ProcessGroup
    experts: ProcessGroup
    """The ranks that hold one copy of the experts between them: `etp` within `ep`."""
    expert_dp: ProcessGroup


def join(layout: Layout) -> Groups:
    """Make the layout's groups. Every rank calls this, after `torch.distributed` is up and its GPU is selected."""
    return _join(layout, torch.distributed.group.WORLD)


@functools.lru_cache(1)
def _join(layout: Layout, _world: ProcessGroup | None) -> Groups:
    """Megatron never destroys its groups, whose threads keep polling, so they are made only for a new layout."""
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        create_gloo_process_groups=False,
        distributed_timeout_minutes=collective_timeout() / timedelta(minutes=1),
    )
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    return Groups(
        Place.of(layout, torch.distributed.get_rank()),
        device,
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        dp=parallel_state.get_data_parallel_group(),
        etp=parallel_state.get_expert_tensor_parallel_group(),
        ep=parallel_state.get_expert_model_parallel_group(),
        experts=parallel_state.get_expert_tensor_and_model_parallel_group(),
        expert_dp=parallel_state.get_expert_data_parallel_group(),
    )
