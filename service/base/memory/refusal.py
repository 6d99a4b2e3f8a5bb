"""Refuse pools that could not run even the smallest pass, before they load anything."""

import shlex
from collections.abc import Mapping

from pissa_serve.actors.training.shares import MIN_MICRO_BATCH_TOKENS, SHARES, share_out
from pissa_serve.clients.errors import InvalidRequestError, LayoutError
from pissa_serve.service.base.memory.costs import Base, stage_costs
from pissa_serve.service.base.memory.fit import SERVER_BYTES, free_on_gpu
from pissa_serve.service.base.memory.hardware import Hardware, gib
from pissa_serve.service.base.pool_plan import PoolPlan


def check_memory(plan: PoolPlan, hardware: Hardware | None, taken: int = 0) -> int:
    """Gives the least host memory that its ranks need on CPUs. `taken` is that of the other pools."""
    if hardware is None:
        return 0
    settings, layout = plan.settings, plan.facts.layout
    base = Base(plan.architecture, settings.dtype or plan.source.dtype)
    stages = stage_costs(base, layout, bool(hardware.gpus), settings.recompute)
    subject = f"{plan.alias} does not fit in {base.dtype} at {layout}"
    advice = f"For the layouts that do, run: pissa plan {shlex.quote(plan.alias)}"
    tokens = min(MIN_MICRO_BATCH_TOKENS, settings.max_sequence_tokens or MIN_MICRO_BATCH_TOKENS)
    if not hardware.gpus:
        each_stage = layout.ranks // layout.pp
        weights = each_stage * sum(stage.base for stage in stages)
        needed = each_stage * sum(stage.runtime + stage.base + stage.activations(tokens) for stage in stages)
        if SERVER_BYTES + taken + needed > hardware.memory_bytes:
            others = f", of which other pools take {gib(taken)}" if taken else ""
            raise LayoutError(
                f"{subject}. Its weights take {gib(weights)}, and with the server and the smallest pass "
                f"{gib(SERVER_BYTES + needed)}. This machine has {hardware}{others}. {advice}"
            )
        return needed
    given: Mapping[str, int] = {name: value for name in SHARES if (value := getattr(settings, name)) is not None}
    free = free_on_gpu(stages, hardware.memory_bytes)
    weights_and_card = f"Its weights take {gib(max(s.base for s in stages))} of a GPU's {gib(hardware.memory_bytes)}."
    if free < max(stage.activations(tokens) for stage in stages):
        raise LayoutError(f"{subject}. {weights_and_card} {advice}")
    try:
        share_out(free, max(s.activations_per_token for s in stages), max(s.cache_per_token for s in stages), given)
    except InvalidRequestError as error:
        raise LayoutError(f"{subject}. {weights_and_card} {error} {advice}") from None
    return 0
