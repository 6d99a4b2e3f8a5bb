"""A plan's figures, beside what ranks hold and choose on a simulated card."""

import pytest

from pissa_serve.actors.models.layouts import resolve_layout
from pissa_serve.clients.schemas.layout import LayoutOptions
from pissa_serve.service.base.memory.adapters import AdapterSize
from pissa_serve.service.base.memory.costs import GPU_RUNTIME_BYTES
from pissa_serve.service.base.memory.fit import Work, try_layout
from pissa_serve.service.base.memory.hardware import Hardware
from pissa_serve.service.commands.plan.model import read_model
from tests.actors.training.pool import batch, run_pool, spec
from tests.second_device import card, run_on_second_device
from tests.tiny_models import tiny_model

TOKENS, CARD_BYTES = 128, 4 * 2**30


def measure(pool):
    from pissa_serve.actors.training.budgets import choose_budgets
    from pissa_serve.actors.training.orders import TrainerSettings

    card.runs_kernels, card.total_bytes, base = False, CARD_BYTES - GPU_RUNTIME_BYTES, card.allocated_bytes
    budgets = choose_budgets(pool.stage, TrainerSettings(pool.stage.groups.place.layout, "float32", 256, ""))
    pool.create("a", spec(rank=8))
    pool.backward("a", batch(0, (2,)))
    pool.backward("a", batch(0, (TOKENS,)))
    return base, pool.status().used_bytes["device"], card.peak_bytes, budgets


@pytest.mark.parametrize(("family", "degrees"), [("qwen3", {}), ("qwen2_moe", {"tp": 2, "ep": 2, "etp": 1})])
def test_the_estimates_are_near_the_peak_and_the_budgets_are_the_pools(family, degrees, tmp_path):
    model = tiny_model(family, num_hidden_layers=4)
    base, adapter, peak, budgets = run_pool(model, tmp_path, measure, run=run_on_second_device, layout=degrees)
    held = read_model(str(model), None, None).base
    layout = resolve_layout(LayoutOptions(**degrees), held.outline, 1)
    work = Work(held, AdapterSize(held.outline, spec(rank=8)), 1, TOKENS)
    [needs] = try_layout(work, Hardware(layout.ranks, 0), layout, recompute=False).memory
    assert needs.base == pytest.approx(base, rel=0.03) and needs.adapters == pytest.approx(adapter, rel=0.05)
    assert needs.base + needs.adapters + needs.activations == pytest.approx(peak, rel=0.2)
    planned = try_layout(work, Hardware(layout.ranks, CARD_BYTES), layout, recompute=False).budgets
    assert planned.model_dump() == pytest.approx(budgets.model_dump(), rel=1e-4)
