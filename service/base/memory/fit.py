"""Whether some work fits a machine in one layout, and what each rank would hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from pissa_serve.actors.training.shares import room_in, share_out
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.clients.schemas.pools import Budgets
from pissa_serve.service.base.memory.adapters import AdapterSize
from pissa_serve.service.base.memory.costs import Base, Costs, stage_costs
from pissa_serve.service.base.memory.hardware import Hardware

SERVER_BYTES = 2**30
"""The API, the coordinator and Ray's own processes, beside ranks on CPUs."""


@dataclass(frozen=True)
class Work:
    base: Base
    adapter: AdapterSize
    tenants: int
    sequence_tokens: int


class RankMemory(Answer):
    """In bytes, on each rank of one pipeline stage."""

    ranks: tuple[int, int] = Field(description="The stage's first and last.")
    runtime: int
    base: int
    adapters: int = Field(description="Of the tenants that were asked for.")
    activations: int = Field(description="Of one micro-batch, with its logits.")
    cache: int
    total: int


class Option(Answer):
    layout: Layout
    recompute: bool
    fits: bool
    tenants_on_device: int = Field(description="With these budgets. Further adapters take turns through host memory.")
    budgets: Budgets
    set_budgets: tuple[str, ...] = Field(
        description="Those that must be set, since the pool's own choice is too small."
    )
    memory: tuple[RankMemory, ...]


def try_layout(work: Work, hardware: Hardware, layout: Layout, recompute: bool) -> Option:
    stages = stage_costs(work.base, layout, bool(hardware.gpus), recompute)
    one_adapter = max(work.adapter.state_bytes(stage.place) for stage in stages)
    needs = Budgets(
        micro_batch_tokens=work.sequence_tokens,
        device_bytes=work.tenants * one_adapter,
        cache_tokens=work.sequence_tokens,
    )
    if hardware.gpus:
        chosen = _on_gpus(stages, needs, hardware.memory_bytes)
        budgets, given = chosen or (needs, [])
        memory = [_held(work, stage, budgets.micro_batch_tokens, budgets.cache_tokens) for stage in stages]
        fits, tenants = chosen is not None, budgets.device_bytes // one_adapter
    else:
        given = [name for name, least in needs if least > getattr(Budgets(), name)]
        if needs.micro_batch_tokens < Budgets().micro_batch_tokens:
            given.append("micro_batch_tokens")  # a pass fills its budget, whereas the cache grows only with use
        budgets = Budgets(**needs.model_dump(include=set(given)))
        memory = [_held(work, stage, work.sequence_tokens, work.sequence_tokens, on_host=True) for stage in stages]
        spare = hardware.memory_bytes - SERVER_BYTES - sum(each.total for each in memory) * layout.ranks // layout.pp
        fits = spare >= 0
        tenants = min(budgets.device_bytes // one_adapter, work.tenants + spare // (one_adapter * layout.ranks))
    return Option(
        layout=layout,
        recompute=recompute,
        fits=fits,
        tenants_on_device=tenants if fits else 0,
        budgets=budgets,
        set_budgets=tuple(given),
        memory=tuple(memory),
    )


def free_on_gpu(stages: Sequence[Costs], gpu_bytes: int) -> int:
    """What the base leaves on the fullest card. That decides the budgets of all ranks."""
    return gpu_bytes - max(stage.runtime + stage.base for stage in stages)


def _on_gpus(stages: Sequence[Costs], needs: Budgets, gpu_bytes: int) -> tuple[Budgets, list[str]] | None:
    """The budgets that the pool would have, and which of them must be set for the needs to be met."""
    free = free_on_gpu(stages, gpu_bytes)
    activations = max(stage.activations_per_token for stage in stages)
    cache = max(stage.cache_per_token for stage in stages)
    if needs.micro_batch_tokens * activations + needs.device_bytes + needs.cache_tokens * cache >= room_in(free):
        return None
    given: dict[str, int] = {}
    while True:
        budgets = share_out(free, activations, cache, given)
        short = {name: least for name, least in needs if getattr(budgets, name) < least}
        if not short:
            return budgets, list(given)
        given |= short


def _held(work: Work, stage: Costs, pass_tokens: int, cache_tokens: int, on_host: bool = False) -> RankMemory:
    place = stage.place
    parts = {
        "runtime": stage.runtime,
        "base": stage.base,
        "adapters": work.tenants * work.adapter.state_bytes(place) + on_host * work.adapter.decomposition_bytes(place),
        "activations": stage.activations(pass_tokens),
        "cache": cache_tokens * stage.cache_per_token,
    }
    last = place.rank + place.layout.ranks // place.layout.pp - 1
    return RankMemory(ranks=(place.rank, last), total=sum(parts.values()), **parts)
