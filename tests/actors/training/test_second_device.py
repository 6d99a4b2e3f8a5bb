"""The trainer's GPU branches, on a simulated card and without the CPU shim, against the same work on a CPU."""

import pytest
import torch

from pissa_serve.actors.adapters.spec import FromCheckpoint
from pissa_serve.actors.models.geometry import local_sites
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.pools import Budgets
from tests.actors.sampling.test_sampling import sample
from tests.actors.training.oracle import joined
from tests.actors.training.pool import assert_near, batch, describe, run_pool, run_pools, spec
from tests.second_device import card, run_on_second_device
from tests.tiny_models import tiny_model

GIB = 2**30
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
"""Triton's interpreter takes milliseconds for each program."""
SPECS = {"pissa": spec("pissa", alpha=8), "lora": spec(rank=3, targets=("v_proj", "up_proj", "down_proj", "lm_head"))}


def whole_life(pool):
    from pissa_serve.actors.models.megatron import cpu_shim

    assert cpu_shim.install.cache_info().currsize == (not torch.cuda.is_available())
    for name, adapter in SPECS.items():
        pool.create(name, adapter)
    pool.passes({"pissa": batch(1, (9, 5)), "lora": batch(2, (7,))})
    pool.evict("lora")
    for name in SPECS:
        pool.optimize(name)
    pool.freeze("pissa", "frozen")
    pool.create("loaded", SPECS["lora"], FromCheckpoint(pool.save("lora")), frozen=True)
    drawn = {"num_samples": 2, "max_tokens": 3, "top_k": 50, "prompt_logprobs": True, "ignore_eos": True}
    samples = sample(pool, ("frozen", drawn), ("loaded", {"max_tokens": 2, "temperature": 0}))
    scores = joined(pool.forward("pissa", batch(3, (6,))))
    pool.create("large", spec("pissa", rank=8))  # which moves the others to host memory
    assert {("device", "host"), ("device", "storage"), ("storage", "device")} <= pool.status().moves.keys()
    return scores, samples, {name: pool.state(name) for name in SPECS}


@pytest.mark.layouts
@pytest.mark.parametrize(
    ("family", "config", "layout", "device_bytes"),
    [
        ("mistral", {}, {}, 330_000),
        ("qwen2_moe", {"num_experts": 2}, {}, 600_000),
        ("qwen3_moe", {"num_experts": 4}, {"tp": 2, "ep": 2, "etp": 1}, 500_000),
    ],
    ids=["dense", "experts", "two ranks"],
)
def test_starting_training_swapping_saving_and_sampling_equal_a_cpus(family, config, layout, device_bytes, tmp_path):
    model, settings = tiny_model(family, **SMALL | config), {"layout": layout, "device_bytes": device_bytes}
    scores, samples, states = run_pool(model, tmp_path, whole_life, run=run_on_second_device, **settings)
    cpu_scores, cpu_samples, cpu_states = run_pool(model, tmp_path, whole_life, **settings)
    torch.testing.assert_close(scores, cpu_scores, rtol=0, atol=2e-5)
    for name in SPECS:
        assert_near(states[name], cpu_states[name], 1e-4)
    for result, expected in zip(samples, cpu_samples, strict=True):
        for each, other in zip(result.samples, expected.samples, strict=True):
            assert (each.tokens, each.logprobs) == (other.tokens, pytest.approx(other.logprobs, abs=2e-5))
    assert samples[0].prompt_logprobs[1:] == pytest.approx(cpu_samples[0].prompt_logprobs[1:], abs=2e-5)


def train_and_sample(pool):
    pool.create("a", spec(rank=2))
    for seed in (1, 2):
        pool.train("a", batch(seed, (70, 2) if seed == 2 else (3,)))
    pool.freeze("a", "frozen")
    [drawn] = sample(pool, ("frozen", {"num_samples": 2, "max_tokens": 3, "ignore_eos": True}))
    return pool.state("a"), [logprob for each in drawn.samples for logprob in each.logprobs]


def test_the_delta_net_sinks_and_latent_attention_equal_a_cpus(tmp_path):
    two_heads = SMALL | {"num_attention_heads": 2, "hidden_size": 32}
    delta_net = {"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sigmoid = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 1}
    models = [
        tiny_model("qwen3_5_text", **two_heads | delta_net),
        tiny_model("gpt_oss", **two_heads, num_local_experts=2),
        tiny_model("deepseek_v3", **two_heads | sigmoid, first_k_dense_replace=0),
    ]
    on_card = run_pools(models, tmp_path, train_and_sample, run=run_on_second_device, cache_tokens=2048)
    for (state, logprobs), expected in zip(on_card, run_pools(models, tmp_path, train_and_sample), strict=True):
        assert_near(state, expected[0], 1e-4)
        assert logprobs == pytest.approx(expected[1], abs=2e-5)


def budgets_on_cards(pool):
    from pissa_serve.actors.training.budgets import choose_budgets
    from pissa_serve.actors.training.orders import TrainerSettings

    def chosen(gib, **given):
        card.total_bytes = card.allocated_bytes + int(gib * GIB)
        return choose_budgets(pool.stage, TrainerSettings(pool.stage.groups.place.layout, "float32", 256, "", **given))

    token_bytes = 2 * 2 * 4 * 8 * 4  # layers, keys and values, heads, head size, fp32
    large, middling, small = chosen(64), chosen(10), chosen(1.7)
    assert 20 * GIB < large.device_bytes < 24 * GIB and large.cache_tokens == 2**22
    assert middling.cache_tokens * token_bytes == pytest.approx(1.5 * GIB, rel=1e-3)
    assert (large.micro_batch_tokens, small.micro_batch_tokens) == (2**14, 1024)
    beside = chosen(10, device_bytes=7 * GIB, micro_batch_tokens=10)
    assert (beside.device_bytes, beside.micro_batch_tokens) == (7 * GIB, 10)
    assert beside.cache_tokens * token_bytes == pytest.approx(0.5 * GIB, rel=1e-3)
    assert chosen(10, device_bytes=2**50).cache_tokens == middling.cache_tokens
    with pytest.raises(InvalidRequestError, match="cache_tokens needs"):
        chosen(1, cache_tokens=GIB)
    with pytest.raises(InvalidRequestError, match="too little"):
        chosen(64, device_bytes=60 * GIB)


def test_open_budgets_follow_the_cards_free_memory(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, budgets_on_cards, run=run_on_second_device)


def budgets(pool):
    return pool.budgets


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs ranks on CPUs: set CUDA_VISIBLE_DEVICES=")
def test_a_cpu_has_fixed_budgets_and_refuses_transformer_engine(tmp_path):
    expected = Budgets(micro_batch_tokens=2048, device_bytes=4 * GIB, cache_tokens=99)
    assert run_pool(tiny_model("llama"), tmp_path, budgets, cache_tokens=99) == expected
    with pytest.raises(InvalidRequestError, match="need GPUs"):
        run_pool(tiny_model("llama"), tmp_path, budgets, kernels="transformer-engine")


def modules_chosen(model, layout):
    """Stand-ins take the place of Transformer Engine's wrappers, which need a real card."""
    from megatron.core.extensions import transformer_engine as te

    from pissa_serve.actors.models.megatron import build
    from pissa_serve.actors.models.megatron.process_groups import join

    architecture, groups = describe(model)[1], join(layout)

    def first_linear(kernels):
        gpt = build.build_gpt(architecture, local_sites(architecture, groups.place), groups, torch.float32, kernels)
        return gpt.decoder.layers[0].feed_forward.gate_up.product

    te.HAVE_TE = False
    with pytest.raises(InvalidRequestError, match="not installed"):
        first_linear("transformer-engine")
    te.HAVE_TE, te.TENorm = True, build.RMSNorm
    for module in (build.ColumnParallelLinear, build.RowParallelLinear):
        setattr(te, f"TE{module.__name__}", type(f"TE{module.__name__}", (module,), {}))
    return [(type(each).__name__, each.weight.is_cuda) for each in map(first_linear, ("torch", "transformer-engine"))]


def test_transformer_engine_is_chosen_by_the_setting_alone_and_built_on_the_card():
    from pissa_serve.clients.schemas.layout import Layout

    [chosen] = run_on_second_device(1, modules_chosen, tiny_model("llama"), Layout(ranks=1))
    assert chosen == [("ColumnParallelLinear", False), ("TEColumnParallelLinear", True)]


def peak_of_groups(pool):
    card.runs_kernels, base = False, card.allocated_bytes
    for name in "ab":
        pool.create(name, spec(rank=32))
    card.peak_bytes = card.allocated_bytes
    pool.passes({name: batch(0, (2,)) for name in "ab"}, backward=False)
    return card.peak_bytes - base, card.allocated_bytes - base


def test_an_adapter_has_left_the_card_before_the_next_group_arrives(tmp_path):
    model, settings = tiny_model("llama"), {"run": run_on_second_device, "device_bytes": 1_500_000}
    peak, one_adapter = run_pool(model, tmp_path, peak_of_groups, **settings)
    assert peak < 1.2 * one_adapter


def activations(pool):
    card.runs_kernels = False
    pool.create("a", spec(rank=1))
    peaks = []
    for tokens in (128, 256):
        card.peak_bytes = before = card.allocated_bytes
        pool.passes({"a": batch(0, (tokens,))})
        peaks.append(card.peak_bytes - before)
    return (peaks[1] - peaks[0]) / 128, pool.stage.activation_bytes_per_token(pool.stage._recompute)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_estimate_of_activations_is_above_what_a_pass_takes_and_near_it(family, recompute, tmp_path):
    model, settings = tiny_model(family, num_hidden_layers=6), {"dtype": "bfloat16", "recompute": recompute}
    taken, estimate = run_pool(model, tmp_path, activations, run=run_on_second_device, **settings)
    assert taken <= estimate <= 2 * taken
