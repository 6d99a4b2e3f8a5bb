"""Experts that share their outer factors, and the orthonormal start. test_layouts.py trains them on each layout."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel

from pissa_serve.actors.adapters.export import export_merged, export_peft
from pissa_serve.actors.adapters.spec import FromCheckpoint
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.clients.errors import InvalidRequestError
from tests.actors.sampling.test_sampling import PROMPT, sample
from tests.actors.training.oracle import ModelOracle, joined
from tests.actors.training.other_models import load, logits_alone, open_pool, other_model, outline, scores
from tests.actors.training.pool import (
    ADAM,
    assert_identical,
    assert_near,
    batch,
    describe,
    read_state,
    run_pools,
    spec,
)
from tests.actors.training.starts import assert_is_the_exact_start
from tests.actors.training.test_operation_counts import work_within
from tests.ranks import run_ranks
from tests.second_device import card, count_work, run_on_second_device
from tests.tiny_models import tiny_model

SPECS = {
    "pissa": spec("pissa", alpha=6, expert_rank=3, expert_sharing="outer"),
    "lora": spec("lora", expert_sharing="outer"),
    "orthonormal": spec("orthonormal", alpha=2, expert_sharing="outer"),
    "unshared": spec("orthonormal", expert_rank=3),
}
MODELS = {
    "dense layers and a shared expert": lambda: tiny_model("qwen2_moe", mlp_only_layers=[0]),
    "transposed and interleaved": lambda: tiny_model("gpt_oss"),
    "stacks that are wider than tall": lambda: tiny_model("qwen3_moe", num_experts=2, moe_intermediate_size=12),
    "through transformers": lambda: other_model("olmoe"),
}
STEPS, PROBE = [batch(1, (9, 4)), batch(2, (7,))], batch(9, (11,))


def train_and_sample(pool):
    seen, base = {}, pool.forward(None, PROBE)
    for name, adapter in SPECS.items():
        pool.create(name, adapter)
        assert pool.forward(name, PROBE) == base
        seen[name] = SimpleNamespace(start=pool.state(name))
    for data in STEPS:
        pool.passes(dict.fromkeys(SPECS, data))
        for name in SPECS:
            pool.optimize(name)
    for name, adapter in SPECS.items():
        seen[name].checkpoint, seen[name].probe = pool.save(name), joined(pool.forward(name, PROBE))
        pool.create(f"frozen {name}", adapter, FromCheckpoint(seen[name].checkpoint, optimizer=False), frozen=True)
    drawn = {"max_tokens": 4, "ignore_eos": True}
    for name, result in zip(SPECS, sample(pool, *((f"frozen {name}", drawn) for name in SPECS)), strict=True):
        [seen[name].sample] = result.samples
    return seen


def through_transformers(folder, scratch):
    return train_and_sample(open_pool(folder, scratch))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """On two ranks: with a half of the experts each, and through transformers as replicas."""
    scratch, (*sharded, whole) = tmp_path_factory.mktemp("shared"), (model() for model in MODELS.values())
    seen = run_pools(sharded, scratch, train_and_sample, layout={"ep": 2})
    return dict(zip(MODELS, [*seen, run_ranks(2, through_transformers, whole, scratch)[0]], strict=True))


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("model", MODELS)
def test_the_start_two_steps_and_a_sample_are_the_textbooks(model, name, runs):
    seen, adapter = runs[model][name], SPECS[name]
    oracle = ModelOracle(MODELS[model](), seen.start, adapter.settings.scale)
    if adapter.init != "lora":
        assert_is_the_exact_start(oracle.model, seen.start, adapter.init, adapter.settings.scale)
    for data in STEPS:
        oracle.backward(data)
        oracle.step(ADAM)
    assert_near(read_state(seen.checkpoint), oracle.state(), 1e-4)
    with torch.no_grad():
        logits = logits_alone(oracle.model, PROMPT + seen.sample.tokens[:-1], oracle.merged())[len(PROMPT) - 1 :]
    assert seen.sample.logprobs == pytest.approx(
        logits.log_softmax(-1)[range(4), seen.sample.tokens].tolist(), abs=2e-5
    )


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("model", ["dense layers and a shared expert", "through transformers"])
@torch.no_grad()
def test_stock_peft_and_a_merged_model_equal_the_trained_adapter(model, name, runs, tmp_path):
    seen, folder = runs[model][name], MODELS[model]()
    described = outline(folder) if model == "through transformers" else describe(folder)
    export_peft(seen.checkpoint, *described, str(tmp_path / "peft"))
    export_merged(seen.checkpoint, *described, str(tmp_path / "merged"))
    assert (scores(load(folder), PROBE) - seen.probe).abs().mean() > 0.005
    adapted = PeftModel.from_pretrained(load(folder), tmp_path / "peft").eval()
    for exported in (adapted, load(tmp_path / "merged")):
        torch.testing.assert_close(scores(exported, PROBE), seen.probe, rtol=0, atol=1e-4)
    query = adapted.base_model.model.model.layers[0].self_attn.q_proj
    assert query.r["default"] == (8 if name == "pissa" else 4)


def test_a_checkpoint_has_a_shared_factor_once_in_a_file_and_a_version_that_older_readers_refuse(runs):
    seen = runs["dense layers and a shared expert"]
    weights = {key: t for key, t in seen["lora"].start.items() if ".experts." in key and key.endswith(".weight")}
    assert sum(t.numel() for t in weights.values()) == 4 * (2 * 64 + 8 * 3 * 32)
    assert weights["model.layers.1.mlp.experts.gate_up_proj.lora_A.weight"].shape == (4, 64)
    assert weights["model.layers.1.mlp.experts.down_proj.lora_B.weight"].shape == (64, 4)
    for each in seen.values():
        assert json.loads(Path(each.checkpoint, "checkpoint.json").read_text())["version"] == 2


def starts_in_any_order(pool):
    """Each is another decomposition of some of the same projections."""
    adapters = [
        spec("pissa", targets=("gate_proj", "up_proj"), expert_sharing="outer"),
        spec("pissa", targets=("up_proj",), expert_sharing="outer"),
        spec("pissa", targets=("up_proj",)),
        spec("orthonormal", targets=("up_proj",)),
    ]
    for number, adapter in enumerate(adapters):
        pool.create(f"first {number}", adapter)
    pool.pissa.clear()
    for number, adapter in reversed(list(enumerate(adapters))):
        pool.create(f"second {number}", adapter)
        assert_identical(pool.state(f"second {number}"), pool.state(f"first {number}"))
    return [(adapter.init, pool.state(f"first {number}")) for number, adapter in enumerate(adapters)]


def test_a_start_does_not_depend_on_what_was_decomposed_before(tmp_path):
    model = tiny_model("qwen3_moe")
    for init, state in run_pools([model], tmp_path, starts_in_any_order)[0]:
        assert_is_the_exact_start(load(model), state, init, 1.0)


def operations_in_layers(pool):
    card.runs_kernels, counts = False, []
    for number in range(6):
        pool.create(str(number), spec(rank=1 + number, expert_sharing="outer"))
    for adapters in (1, 6):
        with work_within(pool.stage, "forward") as forward, count_work() as whole:
            pool.passes({str(number): batch(0, (6,)) for number in range(adapters)})
        launches = sum(count for name, count in whole.operations.items() if name.startswith("triton:"))
        counts.append((forward[0].operations.total(), launches))
    return counts


def test_the_work_for_a_card_does_not_grow_with_experts_or_adapters(tmp_path):
    models = [tiny_model("qwen3_moe", num_experts=experts) for experts in (2, 8)]
    few, many = run_pools(models, tmp_path, operations_in_layers, run=run_on_second_device)
    assert few[0] == few[1] == many[0] == many[1] > (0, 0)


@pytest.mark.parametrize(
    ("family", "targets", "cause"),
    [
        ("llama", None, "no expert is targeted"),
        ("qwen3_moe", ("q_proj",), "no expert is targeted"),
        ("qwen3_moe", ("down_proj", "experts.2.up_proj"), r"all together, but .*experts\.0\.up_proj is not"),
    ],
)
def test_sharing_that_cannot_be_honoured_is_refused(family, targets, cause):
    projections = describe(tiny_model(family))[1].projections
    with pytest.raises(InvalidRequestError, match=cause):
        select_projections(projections, spec(targets=targets, expert_sharing="outer").settings)
