"""Adapters in and out: exports for stock PEFT and transformers, PEFT's adapters, and init jobs' checkpoints."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from pissa_serve.actors.adapters.continuation import continued_settings
from pissa_serve.actors.adapters.export import export_merged, export_peft
from pissa_serve.actors.adapters.peft_import import read_any_adapter, read_peft_adapter
from pissa_serve.actors.adapters.spec import AdapterSpec, FromCheckpoint, FromPeft
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.pissa.distributed import run_distributed
from pissa_serve.actors.pissa.plan import plan_job
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ArtifactError, ModelError
from pissa_serve.clients.schemas.init import InitRequest
from tests.actors.adapters import elsewhere
from tests.actors.training.oracle import joined
from tests.actors.training.pool import ADAM, assert_near, batch, describe, run_pool, spec
from tests.ranks import run_ranks
from tests.tiny_models import tiny_model

PROBE = batch(9, (30,))
EVERYTHING = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")


@torch.no_grad()
def score(model):
    logits = model.eval()(input_ids=torch.tensor([PROBE[0].tokens])).logits[0]
    return logits.log_softmax(-1).gather(1, torch.tensor(PROBE[0].targets)[:, None])[:, 0]


def trained(pool, adapter):
    pool.create("a", adapter)
    for step in range(3):
        pool.train("a", batch(step))
    assert (joined(pool.forward("a", PROBE)) - joined(pool.forward(None, PROBE))).abs().mean() > 0.01
    return pool.save("a", optimizer=False), joined(pool.forward("a", PROBE))


def imported(pool, folder):
    adapter = read_peft_adapter(open_store(str(folder)), pool.stage.architecture, pool.base)
    pool.create("a", AdapterSpec(adapter.settings, "lora"), FromPeft(str(folder)))
    return joined(pool.forward("a", PROBE))


@pytest.mark.parametrize(
    ("family", "adapter", "expert_format"),
    [
        ("llama", spec("pissa", alpha=10, targets=EVERYTHING), None),
        ("qwen3", spec("pissa", rslora=True, targets=("q_proj", "v_proj"), layers=(1,)), None),
        ("qwen2", spec("lora", alpha=32, targets=EVERYTHING), None),
        ("qwen3_moe", spec("pissa", expert_rank=3), "per-expert"),
        ("qwen3_moe", spec("pissa", expert_rank=3), "fused"),
        ("mixtral", spec("lora", alpha=32, rslora=True), None),
        ("qwen2_moe", spec("pissa"), None),
        ("granitemoe", spec("pissa"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_original_plus_an_export_is_the_trained_model(family, adapter, expert_format, tmp_path):
    folder = tiny_model(family)
    checkpoint, expected = run_pool(folder, tmp_path, trained, adapter, layout={"tp": 2, "pp": 2})
    export_peft(checkpoint, *describe(folder), str(tmp_path / "peft"), expert_format=expert_format)
    export_merged(checkpoint, *describe(folder), str(tmp_path / "merged"))
    with mock.patch("torch.linalg.svd", side_effect=AssertionError("loading ran the SVD")):
        adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "peft")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for scores in (score(adapted), score(merged), run_pool(folder, tmp_path, imported, tmp_path / "peft")):
        torch.testing.assert_close(scores, expected, rtol=0, atol=2e-5)


def saved_by_peft(folder, output, **config):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(init_lora_weights=False, **config))
    model.save_pretrained(output)
    return model


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3", {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "use_rslora": True}),
        (
            "qwen2",
            {
                "target_modules": ["q_proj", "down_proj", "lm_head"],
                "rank_pattern": {"down_proj": 2},
                "alpha_pattern": {r"^model\.layers\.[1-9]\.self_attn\.(q|k)_proj": 3},
            },
        ),
        ("qwen3_moe", {"r": 3, "target_modules": ["v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=["rslora", "patterns", "fused experts"],
)
def test_an_adapter_starts_from_what_peft_saved(family, config, tmp_path):
    expected = score(saved_by_peft(tiny_model(family), tmp_path / "peft", **config))
    scores = run_pool(tiny_model(family), tmp_path, imported, tmp_path / "peft", layout={"tp": 2})
    torch.testing.assert_close(scores, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "astra"}, "changed base"),
        ({"peft_type": "IA3"}, "Only LoRA"),
        ({"r": 0}, "bad r"),
        ({}, "fits no projection"),
    ],
    ids=str,
)
def test_an_adapter_that_would_be_misread_is_refused(change, reason, tmp_path):
    saved_by_peft(tiny_model("llama"), tmp_path, target_modules=["q_proj", "up_proj"])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    source, architecture = describe(tiny_model("qwen3"))  # its q_proj is wider
    with pytest.raises(ArtifactError, match=reason):
        read_peft_adapter(open_store(str(tmp_path)), architecture, source.record("0"))


def from_the_job(pool, location):
    settings = read_index(open_store(location)).settings
    pool.create("job", AdapterSpec(settings, "pissa"), FromCheckpoint(location))
    pool.create("pool", AdapterSpec(settings, "pissa"))
    assert pool.forward("job", PROBE) == pool.forward(None, PROBE)
    for name in ("job", "pool"):
        pool.train(name, batch(1))
    assert_near(pool.state("job"), pool.state("pool"), 1e-3)


def test_a_step_zero_checkpoint_trains_like_the_pools_own_pissa_and_only_on_its_base(tmp_path):
    folder, other = tiny_model("qwen3_moe"), tiny_model("qwen3_moe", seed=1)
    request = InitRequest(model=str(folder), rank=4, alpha=8, expert_rank=2, output=str(tmp_path / "job"), verify=False)
    run_ranks(1, run_distributed, plan_job(request, 1))
    checkpoint = str(tmp_path / "job" / "checkpoint")
    run_pool(folder, tmp_path, from_the_job, checkpoint, layout={"ep": 2})
    with pytest.raises(ArtifactError, match="belongs to"):
        run_pool(other, tmp_path, from_the_job, checkpoint)
    export_peft(checkpoint, *describe(folder), str(tmp_path / "peft"))
    with pytest.raises(ArtifactError, match="belongs to"):
        run_pool(other, tmp_path, imported, tmp_path / "peft")


def continued(pool, folder, job, steps):
    architecture, start = pool.stage.architecture, str(job / "checkpoint")
    adapter = read_any_adapter(open_store(str(folder)), architecture, "")
    settings = continued_settings(adapter, read_index(open_store(start)), architecture)
    with pytest.raises(ArtifactError, match=r"give job= as well.*pissa convert"):
        imported(pool, folder)
    pool.create("a", AdapterSpec(settings, "pissa"), FromPeft(str(folder), start))
    scores = [joined(pool.forward("a", PROBE))]
    for step in range(steps):
        pool.train("a", batch(step))
        scores.append(joined(pool.forward("a", PROBE)))
    return scores, pool.state("a")


def step_in_peft(model, optimizer, data):
    for datum in data:
        logprobs = model(input_ids=torch.tensor([datum.tokens])).logits[0].log_softmax(-1)
        chosen = logprobs.gather(1, torch.tensor(datum.targets)[:, None])[:, 0]
        (-chosen @ torch.tensor(datum.weights)).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("family", "job"),
    [("llama", {"alpha": 10}), ("qwen3_moe", {"targets": ("q_proj", "down_proj"), "expert_format": "fused"})],
    ids=str,
)
def test_a_tenant_continues_from_a_residuals_adapter_as_peft_and_adamw_would(family, job, tmp_path):
    job = elsewhere.artifact(family, **job)
    model = elsewhere.trained(elsewhere.on_residual(job), tmp_path / "peft")
    scores, _ = run_pool(tiny_model(family), tmp_path, continued, tmp_path / "peft", job, 2, layout={"tp": 2})
    trainable, betas = [p for p in model.parameters() if p.requires_grad], (ADAM.beta1, ADAM.beta2)
    optimizer = torch.optim.AdamW(trainable, ADAM.learning_rate, betas, ADAM.eps, ADAM.weight_decay)
    expected = [score(model)]
    for step in range(2):
        step_in_peft(model, optimizer, batch(step))
        expected.append(score(model))
    assert (expected[2] - expected[0]).abs().mean() > 0.01
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("job", [{"expert_sharing": "outer"}, {"targets": ("up_proj",)}], ids=str)
def test_experts_that_peft_has_joined_and_untied_continue_each_by_itself(job, tmp_path):
    job = elsewhere.artifact("qwen3_moe", **job)
    expected = score(elsewhere.trained(elsewhere.on_residual(job), tmp_path / "peft"))
    [scores], state = run_pool(
        tiny_model("qwen3_moe"), tmp_path, continued, tmp_path / "peft", job, 0, layout={"ep": 2}
    )
    torch.testing.assert_close(scores, expected, rtol=0, atol=2e-5)
    weight, start = (state[f"model.layers.1.mlp.experts.5.up_proj.lora_B.{kind}"] for kind in ("weight", "start"))
    assert (weight - start).norm() < 0.5 * start.norm()  # or products in bfloat16 would lose the update


def with_changed_files(pool, model):
    pool.create("lora", spec())
    checkpoint, (source, architecture) = pool.save("lora"), describe(model)
    original = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes((tiny_model("llama", seed=1) / "model.safetensors").read_bytes())
    with pytest.raises(ModelError, match="have changed since the pool loaded them"):
        export_merged(checkpoint, source, architecture, str(pool.scratch / "merged"))
    assert not (pool.scratch / "merged/config.json").exists()
    with pytest.raises(ModelError, match="have changed since the pool loaded them"):
        pool.create("pissa", spec("pissa"))
    (model / "model.safetensors").write_bytes(original[:-100])
    with pytest.raises(ModelError, match=r"have changed since the pool loaded them.*ends before"):
        export_merged(checkpoint, source, architecture, str(pool.scratch / "merged"))
    (model / "model.safetensors").write_bytes(original)
    pool.create("pissa", spec("pissa"))
    assert "config.json" in export_merged(checkpoint, source, architecture, str(pool.scratch / "merged"))


def test_a_merged_export_and_a_pissa_start_refuse_files_that_are_no_longer_the_pools(tmp_path):
    tiny_model("llama", seed=1)
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    run_pool(model, tmp_path, with_changed_files, model)
