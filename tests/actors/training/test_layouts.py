"""Different adapters in shared passes, on every layout, against transformers and torch's AdamW."""

import pytest
import torch
import torch.distributed as dist

from pissa_serve.actors.adapters.spec import FromCheckpoint
from tests.actors.training.oracle import ModelOracle, joined
from tests.actors.training.pool import ADAM, assert_identical, assert_near, batch, describe, read_state, run_pool, spec
from tests.actors.training.starts import assert_is_the_exact_start
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.layouts
CLIPPED = ADAM.model_copy(update={"grad_clip_norm": 2.0})
STEPS = [
    {"pissa": (batch(1), ADAM), "lora": (batch(2, (5, 20, 1, 11)), CLIPPED)},
    {"pissa": (batch(3, (7,)), CLIPPED), "lora": (batch(4, (6,)), ADAM)},
]
STEPS[0] |= {"shared pissa": (batch(5, (4, 9)), CLIPPED), "shared": (batch(6, (8,)), ADAM)}
STEPS[1] |= {"shared pissa": (batch(7, (5,)), ADAM), "shared": (batch(8, (3, 6)), CLIPPED)}


def adapters(model, shared=None):
    """With `shared`, also two whose experts share their outer factors: a PiSSA adapter, and one of that start."""
    experts = {"expert_rank": 2} if describe(model)[1].num_experts else {}
    sharing = {
        "shared pissa": spec("pissa", 3, alpha=5, expert_sharing="outer"),
        "shared": spec(shared, 2, targets=("k_proj", "up_proj", "down_proj"), expert_rank=5, expert_sharing="outer"),
    }
    return (sharing if shared else {}) | {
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
        results = pool.passes({name: step[name][0] for name in specs})
        history.append({name: (results[name], pool.optimize(name, step[name][1])) for name in specs})
    assert pool.forward(None, batch(0)) == base
    assert_identical({name: pool.stage.gpt.state_dict()[name] for name in frozen}, frozen)
    for name in specs:
        assert_replicas_are_identical(pool, name)
    return starts, history, {name: pool.state(name) for name in specs}


def assert_replicas_are_identical(pool, name):
    adapter, own = pool.store.resident(name), {}
    for projection, shard, a, b in adapter.layout.factors(adapter.tensors["weight"]):
        owner_of_a, owner_of_b = projection.factor_owners(adapter.spec.settings)
        own[owner_of_a, "A", shard.inputs] = a.tolist()
        own[owner_of_b, "B", shard.outputs] = b.tolist()
    others = [None] * dist.get_world_size()
    dist.all_gather_object(others, own)
    assert all(other[key] == own[key] for other in others for key in other.keys() & own.keys())


def check(family, scratch, layout, shared=None, **settings):
    model = tiny_model(family)
    specs = adapters(model, shared)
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
        if adapter.init != "lora":
            assert_is_the_exact_start(oracle.model, starts[name], adapter.init, adapter.settings.scale)


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("llama", {}, {}),
        pytest.param(
            "qwen3_moe", {}, {"shared": "lora"}, id="experts_on_one_rank"
        ),  # scripts/gpu-check picks it by this name
        ("llama", {"tp": 2, "pp": 2}, {}),
        ("qwen3", {"ranks": 2}, {}),
        ("qwen2", {"tp": 2, "ranks": 4}, {"recompute": True}),
        ("qwen3_moe", {"ep": 2}, {"shared": "lora"}),
        ("qwen3_moe", {"tp": 2, "ep": 2, "etp": 2}, {"shared": "orthonormal"}),
        ("qwen3_moe", {"tp": 2, "etp": 1}, {"shared": "orthonormal"}),
        ("qwen3_moe", {"etp": 2}, {"shared": "lora"}),
        ("qwen3_moe", {"tp": 4, "ep": 8, "etp": 1}, {"shared": "lora"}),
        ("qwen2_moe", {"tp": 2, "pp": 2}, {"recompute": True}),
        ("granitemoe", {"pp": 2, "ep": 2}, {"shared": "lora", "recompute": True}),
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


@pytest.mark.parametrize("sharing", ["none", "outer"])
def test_a_checkpoint_with_a_pending_gradient_resumes_exactly_and_on_another_layout(sharing, tmp_path):
    model, layout = tiny_model("qwen3_moe"), {"tp": 2, "ep": 2, "etp": 2}
    adapter = spec("pissa", targets=("k_proj", "o_proj", "gate_proj", "down_proj", "lm_head"), expert_sharing=sharing)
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
