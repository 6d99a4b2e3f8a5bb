"""Adapters that take turns in room for one get the result of training alone."""

from unittest import mock

import pytest
import torch

from pissa_serve.actors.adapters import tiers
from pissa_serve.actors.adapters.spec import FromCheckpoint
from tests.actors.training.oracle import AdamOracle
from tests.actors.training.pool import ADAM, assert_identical, assert_near, batch, run_pool, spec
from tests.tiny_models import tiny_model

SHARP = ADAM.model_copy(update={"eps": 1e-8, "beta2": 0.999})
# Opposing gradients, and different numbers of steps.
DATA = {"a": [batch(1), batch(2), batch(3)], "b": [batch(1, weight=-1.0), batch(2, weight=-1.0)]}
CASES = {
    "fp32": ("llama", "float32", spec("pissa")),
    "bf16 with fp32 masters": ("llama", "bfloat16", spec("lora", dtype="bfloat16")),
    "mixed dtypes": ("qwen3_moe", "bfloat16", spec("pissa", dtype="float32", expert_dtype="bfloat16")),
    "dense and expert groups": ("qwen3_moe", "float32", spec("lora", expert_rank=2)),
}


def alone(pool, adapter):
    """Each adapter by itself and never swapped, beside torch's AdamW on the same gradients."""
    ends, baselines = {}, {}
    for name, batches in DATA.items():
        pool.create(name, adapter)
        size, oracle = pool.store.size(name), AdamOracle(pool.state(name))
        for data in batches:
            pool.backward(name, data)
            oracle.take_gradients(pool.state(name))
            oracle.step(SHARP)
            pool.optimize(name, SHARP)
        ends[name], baselines[name] = pool.state(name), oracle.state()
        pool.delete(name)
    assert not pool.status().moves
    return size, ends, baselines


def interleaved(pool, adapter):
    pool.create("a", adapter)
    pool.train("a", DATA["a"][0], SHARP)
    pool.create("b", adapter)
    for for_a, for_b in zip(DATA["a"][1:], DATA["b"], strict=True):
        pool.backward("a", for_a)
        pool.backward("b", for_b)
        assert pool.status().tiers["a"] != "device"  # evicted between its backward pass and its step
        pool.optimize("a", SHARP)
        pool.optimize("b", SHARP)
    return {name: pool.state(name) for name in DATA}, pool.status().moves


@pytest.mark.parametrize("tier", ["host", "storage"])
@pytest.mark.parametrize("case", CASES)
def test_interleaved_equals_alone_and_adamw(case, tier, tmp_path):
    family, dtype, adapter = CASES[case]
    model, layout = tiny_model(family), {"ep": 2} if case == "dense and expert groups" else {}
    size, ends, baselines = run_pool(model, tmp_path, alone, adapter, dtype=dtype, layout=layout)
    budgets = {"device_bytes": size, "host_bytes": 2**30 if tier == "host" else 0}
    swapped, moves = run_pool(model, tmp_path, interleaved, adapter, dtype=dtype, layout=layout, **budgets)
    assert set(moves) == {("device", tier), (tier, "device")}
    assert_identical(swapped, ends)
    for name in DATA:
        assert_near(swapped[name], baselines[name], 1e-6)
        assert swapped[name]["step"] == len(DATA[name])


def with_a_leaky_swap(pool, adapter, left_out):
    """A store that leaves these tensors on the device for whoever comes next."""
    copy, build, left = tiers.copy_tensors, pool.store.add, {}

    def leave_behind(tensors):
        return tensors | {name: left.setdefault(name, tensors[name]) for name in left_out}

    def add(name, spec, layout, frozen, make):
        build(name, spec, layout, frozen, lambda: leave_behind(make()))

    with (
        mock.patch.object(tiers, "copy_tensors", lambda *args: leave_behind(copy(*args))),
        mock.patch.object(pool.store, "add", add),
    ):
        return interleaved(pool, adapter)[0]


@pytest.mark.parametrize("left_out", [("exp_avg", "exp_avg_sq"), ("exp_avg_sq",), ("step",)], ids="+".join)
def test_the_comparison_notices_state_left_out_of_the_swap(left_out, tmp_path):
    model, adapter = tiny_model("llama"), spec("pissa")
    size, _, baselines = run_pool(model, tmp_path, alone, adapter)
    leaky = run_pool(model, tmp_path, with_a_leaky_swap, adapter, left_out, device_bytes=size)
    weights = [name for name in baselines["b"] if name.endswith(".weight")]
    with pytest.raises(AssertionError):
        assert_near(
            {name: leaky["b"][name] for name in weights}, {name: baselines["b"][name] for name in weights}, 1e-3
        )


def in_shared_calls(pool, specs):
    for name, adapter in specs.items():
        pool.create(name, adapter)
        pool.create(f"{name} alone", adapter)
    for step in range(3):
        data = {name: batch(10 * step + index) for index, name in enumerate(specs)}
        pool.passes(data)
        for name in specs:
            pool.optimize(name)
            pool.train(f"{name} alone", data[name])
    return [(pool.state(name), pool.state(f"{name} alone")) for name in specs]


@pytest.mark.parametrize("mixing", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_sharing_a_call_changes_nothing_unmixed_and_only_rounding_mixed(family, mixing, tmp_path):
    specs = {"a": spec("pissa"), "b": spec("lora", rank=2), "c": spec("pissa", rank=8, targets=("up_proj",))}
    for shared, by_itself in run_pool(tiny_model(family), tmp_path, in_shared_calls, specs, mixing=mixing):
        torch.testing.assert_close(shared, by_itself, rtol=1e-5 * mixing, atol=1e-5 * mixing)


def life_cycle(pool):
    adapter = spec("pissa")
    pool.create("a", adapter)
    pristine = pool.state("a")
    pool.train("a", batch(1))
    pool.backward("a", batch(2))
    trained, weights_only = pool.state("a"), pool.save("a", optimizer=False)
    pool.delete("a")
    pool.create("a", adapter)
    assert_identical(pool.state("a"), pristine)

    pool.create("b", adapter, FromCheckpoint(weights_only, optimizer=False))
    assert_identical(pool.state("b"), pristine | {name: t for name, t in trained.items() if name.endswith(".weight")})
    pool.train("b", batch(3), ADAM.model_copy(update={"learning_rate": 0.0}))
    assert all(torch.equal(t, trained[name]) for name, t in pool.state("b").items() if name.endswith(".weight"))
    assert pool.optimize("b").model_dump() == {"grad_norm": 0.0, "step": 1, "passes": None}


def test_nothing_outlives_a_deletion_and_loaded_weights_stay(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, life_cycle)


def seeds_and_cache(pool):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        pool.create(name, spec(seed=seed))
    a, b, c = (pool.state(name) for name in "abc")
    assert_identical(a, b)
    factor = "model.layers.1.mlp.down_proj.lora_A.weight"
    assert not torch.equal(a[factor], c[factor])
    assert 0.9 * 96**-0.5 < a[factor].abs().max() <= 96**-0.5

    pool.create("wide", spec("pissa", rank=16))
    with mock.patch("pissa_serve.actors.pissa.decompose.top_triplets", side_effect=AssertionError("solved again")):
        pool.create("narrow", spec("pissa", rank=2))
    assert_identical(pool.state("narrow")[factor], pool.state("wide")[factor][:2])


def test_the_seed_decides_lora_and_one_decomposition_serves_lower_ranks(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, seeds_and_cache)
