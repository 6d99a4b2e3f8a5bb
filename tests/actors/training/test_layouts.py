"""Two different adapters in shared passes, on every layout, against transformers and torch's AdamW."""

import pytest
import torch
import torch.distributed as dist

from pissa_serve.actors.adapters.spec import FromCheckpoint
from tests.actors.training.oracle import ModelOracle, joined, weight_of
from tests.actors.training.pool import ADAM, assert_identical, assert_near, batch, describe, read_state, run_pool, spec
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.layouts
CLIPPED = ADAM.model_copy(update={"grad_clip_norm": 2.0})
STEPS = [
    {"pissa": (batch(1), ADAM), "lora": (batch(2, (5, 20, 1, 11)), CLIPPED)},
    {"pissa": (batch(3, (7,)), CLIPPED), "lora": (batch(4, (6,)), ADAM)},
]


def adapters(model):
    experts = {"expert_rank": 2} if describe(model)[1].num_experts else {}
    return {
        "pissa": spec("pissa", 4, alpha=8, **experts),
        "lora": spec("lora", 3, seed=5, rslora=True, targets=("q_proj", "v_proj", "up_proj", "down_proj", "lm_head")),
    }


def train_both(pool, specs):
    frozen = {name: p.clone() for name, p in pool.stage.gpt.state_dict().items() if p is not None}
    base = pool.forward(None, batch(0))
    for name, adapter in specs.items():
        pool.create(name, adapter)
        assert pool.forward(name, batch(0)) == base
    starts, history = {name: pool.state(name) for name in specs}, []
    for step in STEPS:
        results = pool.passes({name: data for name, (data, _) in step.items()})
        history.append({name: (results[name], pool.optimize(name, adam)) for name, (_, adam) in step.items()})
    assert pool.forward(None, batch(0)) == base
    assert_identical({name: pool.stage.gpt.state_dict()[name] for name in frozen}, frozen)
    for name in specs:
        assert_replicas_are_identical(pool, name)
    return starts, history, {name: pool.state(name) for name in specs}


def assert_replicas_are_identical(pool, name):
    adapter, own = pool.store.resident(name), {}
    for projection, shard, a, b in adapter.layout.factors(adapter.tensors["weight"]):
        own[projection.name, "A", shard.inputs] = a.tolist()
        own[projection.name, "B", shard.outputs] = b.tolist()
    others = [None] * dist.get_world_size()
    dist.all_gather_object(others, own)
    assert all(other[key] == own[key] for other in others for key in other.keys() & own.keys())


def check(family, scratch, layout, **settings):
    model = tiny_model(family)
    specs = adapters(model)
    starts, history, ends = run_pool(
        model, scratch, train_both, specs, layout=layout, micro_batch_tokens=24, **settings
    )
    for name, adapter in specs.items():
        oracle = ModelOracle(model, starts[name], adapter.settings.scale)
        for step, outcome in zip(STEPS, history, strict=True):
            (data, adam), (result, stepped) = step[name], outcome[name]
            loss, logprobs = oracle.backward(data)
            torch.testing.assert_close(joined(result), logprobs, rtol=0, atol=2e-5)
            assert result.loss == pytest.approx(loss, rel=1e-5)
            assert stepped.grad_norm == pytest.approx(oracle.step(adam), rel=1e-5)
        assert_near(ends[name], oracle.state(), 1e-4)
    assert_starts_from_the_top_components(oracle.model, starts["pissa"], specs["pissa"].settings.scale)


def assert_starts_from_the_top_components(model, state, scale):
    parameters = dict(model.named_parameters())
    for name in [key.removesuffix(".lora_A.start") for key in state if key.endswith("A.start")]:
        a, b = state[f"{name}.lora_A.start"].double(), state[f"{name}.lora_B.start"].double()
        u, s, vh = torch.linalg.svd(weight_of(parameters, name).double(), full_matrices=False)
        best = u[:, : len(a)] * s[: len(a)] @ vh[: len(a)]
        assert (scale * b @ a - best).norm() <= 1e-3 * best.norm(), name
        torch.testing.assert_close(a.norm(dim=1), b.norm(dim=0), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("llama", {}, {}),
        pytest.param("qwen3_moe", {}, {}, id="experts_on_one_rank"),  # scripts/gpu-check picks it by this name
        ("llama", {"tp": 2, "pp": 2}, {}),
        ("qwen3", {"ranks": 2}, {}),
        ("qwen2", {"tp": 2, "ranks": 4}, {"recompute": True}),
        ("qwen3_moe", {"ep": 2}, {}),
        ("qwen3_moe", {"tp": 2, "ep": 2, "etp": 2}, {}),
        ("qwen3_moe", {"tp": 2, "etp": 1}, {}),
        ("qwen3_moe", {"etp": 2}, {}),
        ("qwen3_moe", {"tp": 4, "ep": 8, "etp": 1}, {}),
        ("qwen2_moe", {"tp": 2, "pp": 2}, {"recompute": True}),
        ("granitemoe", {"pp": 2, "ep": 2}, {}),
        ("mixtral", {"tp": 2, "ep": 2, "etp": 2}, {"recompute": True}),
    ],
    ids=str,
)
def test_layouts(family, layout, settings, tmp_path):
    check(family, tmp_path, layout, **settings)


def one_step(pool, adapter):
    pool.create("a", adapter)
    start = pool.state("a")
    pool.train("a", batch(1))
    return start, pool.state("a")


def test_one_experts_projection_can_be_targeted_without_its_neighbours(tmp_path):
    model, adapter = tiny_model("qwen3_moe"), spec("pissa", targets=("experts.2.up_proj", "experts.7.down_proj"))
    start, end = run_pool(model, tmp_path, one_step, adapter, layout={"ep": 2})
    oracle = ModelOracle(model, start, 1.0)
    oracle.backward(batch(1))
    oracle.step(ADAM)
    assert len(oracle.weights) == 8
    assert_near(end, oracle.state(), 1e-4)


def save_midway(pool, adapter):
    pool.create("a", adapter)
    pool.train("a", batch(1))
    pool.backward("a", batch(2))
    midway = pool.save("a")
    return midway, finish_training(pool)


def finish_training(pool):
    pool.train("a", batch(3))
    return pool.state("a")


def resume(pool, adapter, location):
    pool.create("a", adapter, FromCheckpoint(location))
    return pool.state("a"), finish_training(pool)


def test_a_checkpoint_with_a_pending_gradient_resumes_exactly_and_on_another_layout(tmp_path):
    model, layout = tiny_model("qwen3_moe"), {"tp": 2, "ep": 2, "etp": 2}
    adapter = spec("pissa", targets=("k_proj", "o_proj", "gate_proj", "down_proj", "lm_head"))
    midway, expected = run_pool(model, tmp_path, save_midway, adapter, layout=layout)
    assert_identical(run_pool(model, tmp_path, resume, adapter, midway, layout=layout)[1], expected)
    loaded, ended = run_pool(model, tmp_path, resume, adapter, midway, layout={"pp": 2})
    assert_identical(loaded, read_state(midway))
    assert_near(ended, expected)


def step_zero(pool):
    pool.create("a", spec("pissa", dtype="bfloat16"))
    pool.create("b", spec("pissa", rank=7, alpha=3))
    return [pool.forward(name, batch(0)) for name in (None, "a", "b")]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe"])
def test_a_new_pissa_adapter_equals_a_16_bit_base_bit_for_bit(family, dtype, tmp_path):
    base, *adapters = run_pool(tiny_model(family), tmp_path, step_zero, layout={"tp": 2}, dtype=dtype)
    assert adapters == [base, base]
