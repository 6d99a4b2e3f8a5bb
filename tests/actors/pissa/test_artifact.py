"""What a job writes, judged by transformers, PEFT, safetensors and an fp64 SVD."""

import hashlib
import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pissa_serve.actors.formats import model_layout
from pissa_serve.actors.formats.checkpoint import CheckpointReader
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError, ModelError
from pissa_serve.clients.schemas.manifest import Manifest
from tests.actors.pissa.jobs import (
    assert_reproduces,
    files_in,
    init,
    load_model,
    logprobs,
    plan_for,
    run_plan,
    tensors_in,
)
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A sharded source with a tokenizer and some files that must stay behind, split on two ranks."""
    source = shutil.copytree(tiny_model("qwen2", shard_size="100KB"), tmp_path_factory.mktemp("job") / "source")
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template="{{ messages }}").save_pretrained(source)
    for name in ("LICENSE", "modeling_custom.py", "training_args.bin", "README.md"):
        (source / name).write_text(name)
    output = source.with_name("output")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_layout, "MIN_FILE_BYTES", 100_000)
        plan = plan_for(source, output, rank=6, alpha=15, ranks=2)
    return source, output, plan, run_plan(plan)


def test_stock_libraries_rebuild_the_source_without_an_svd(job, monkeypatch):
    source, output, _, _ = job
    monkeypatch.setattr(torch.linalg, "svd", None)
    monkeypatch.setattr(torch, "svd_lowrank", None)
    assert_reproduces(source, output)
    by_adapter_alone = AutoPeftModelForCausalLM.from_pretrained(output / "adapter")
    torch.testing.assert_close(logprobs(by_adapter_alone), logprobs(load_model(source)), atol=1e-4, rtol=0)


def test_factors_and_residual_equal_those_of_pefts_pissa(job):
    source, output, plan, _ = job
    config = LoraConfig(r=6, lora_alpha=15, init_lora_weights="pissa", target_modules="all-linear")
    theirs = get_peft_model(load_model(source), config)
    adapter, residual = tensors_in(output / "adapter"), tensors_in(output / "residual")
    assert len(adapter) == sum("lora_" in name for name, _ in theirs.named_parameters())
    for p in plan.projections:
        module = theirs.base_model.model.get_submodule(p.name)
        a, b = (adapter[f"base_model.model.{p.name}.lora_{factor}.weight"] for factor in "AB")
        signs = (a * module.lora_A.default.weight).sum(1).sign()
        torch.testing.assert_close(a * signs[:, None], module.lora_A.default.weight, atol=1e-3, rtol=0)
        torch.testing.assert_close(b * signs, module.lora_B.default.weight, atol=1e-3, rtol=0)
        torch.testing.assert_close(residual[f"{p.name}.weight"], module.base_layer.weight, atol=1e-4, rtol=0)


def test_the_manifest_describes_every_file_and_matrix(job):
    source, output, plan, manifest = job
    assert Manifest.model_validate_json((output / "manifest.json").read_bytes()) == manifest
    assert files_in(output) == {*manifest.files, "manifest.json"} == {*plan.keys(), "manifest.json"}
    assert {path.name for path in output.iterdir()} == {"residual", "adapter", "checkpoint", "manifest.json"}
    for key, record in manifest.files.items():
        data = (output / key).read_bytes()
        assert (record.size, record.sha256) == (len(data), hashlib.sha256(data).hexdigest())
    weights = tensors_in(source)
    assert len(manifest.matrices) == 14
    for matrix in manifest.matrices:
        values = torch.linalg.svdvals(weights[f"{matrix.name}.weight"].double())
        assert matrix.singular_values == pytest.approx(values[:6].tolist(), rel=1e-5)
        assert matrix.energy == pytest.approx(float(values[:6].square().sum() / values.square().sum()), rel=1e-5)
    assert manifest.verification.verifier == "megatron"
    assert 0 < manifest.verification.mean_error <= manifest.verification.limit == 1e-4
    assert list(manifest.seconds) == ["starting", "decomposing", "writing", "verifying", "publishing"]
    written = sum(record.size for record in manifest.files.values())
    assert plan.estimate().bytes_to_write == pytest.approx(written, rel=0.02)


def test_the_fingerprint_follows_its_documented_definition(job):
    source, _, _, manifest = job
    lines = [
        json.dumps([name, "F32", list(t.shape), hashlib.sha256(t.numpy()).hexdigest()], separators=(",", ":")) + "\n"
        for name, t in sorted(tensors_in(source).items())
    ]
    assert manifest.source.fingerprint == hashlib.sha256("".join(lines).encode()).hexdigest()


def test_data_files_are_copied_and_code_is_not(job):
    source, output, _, manifest = job
    residual = output / "residual"
    assert "model.safetensors.index.json" in files_in(residual)
    for name in ("LICENSE", "tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (residual / name).read_bytes() == (source / name).read_bytes()
    assert not {"modeling_custom.py", "training_args.bin"} & files_in(residual)
    assert AutoTokenizer.from_pretrained(residual).encode("abc") == AutoTokenizer.from_pretrained(source).encode("abc")
    for folder, partner in (("residual", "../adapter"), ("adapter", "../residual")):
        readme = (output / folder / "README.md").read_text()
        assert partner in readme and manifest.source.fingerprint in readme


def test_the_checkpoint_is_a_true_step_zero(job):
    _, output, plan, manifest = job
    store = open_store(str(output / "checkpoint"))
    index = read_index(store)
    assert (index.step, index.init, index.base, index.settings.scale) == (0, "pissa", manifest.source, 2.5)
    reader, adapter = CheckpointReader(store, index), tensors_in(output / "adapter")
    for p in plan.projections:
        expected = tuple(adapter[f"base_model.model.{p.name}.lora_{factor}.weight"] for factor in "AB")
        for kind, factor in (("weight", 1), ("start", 1), ("exp_avg", 0), ("exp_avg_sq", 0)):
            torch.testing.assert_close(reader.read(p, kind), [t * factor for t in expected], atol=0, rtol=0)


def test_untargeted_tensors_keep_their_bytes_and_dtypes(tmp_path):
    source = shutil.copytree(tiny_model("llama", "bfloat16"), tmp_path / "source")
    extras = {"a.count": torch.arange(3), "a.flag": torch.tensor(True), "a.none": torch.ones(0), "a.x": torch.randn(5)}
    before = tensors_in(source) | extras
    save_file(before, source / "model.safetensors")
    manifest = init(source, tmp_path / "output", targets=["q_proj", "v_proj"], layers=[1])
    after = tensors_in(tmp_path / "output/residual")
    assert {name: t.dtype for name, t in after.items()} == {name: t.dtype for name, t in before.items()}
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"model.layers.1.self_attn.{name}.weight" for name in ("q_proj", "v_proj")}
    check = manifest.verification
    assert check.dtype == "bfloat16" and 0 < check.mean_error <= check.limit == 4 * check.noise


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_mask_constant_may_be_or_become_infinite(tmp_path, dtype):
    source = shutil.copytree(tiny_model("llama"), tmp_path / "source")
    scalars = {"attention.masked_bias": torch.tensor(-1e9), "linear.input_max": torch.tensor(float("inf"))}
    save_file(tensors_in(source) | scalars, source / "model.safetensors")
    init(source, tmp_path / "output", dtype=dtype, verify=False)
    after = tensors_in(tmp_path / "output/residual")
    assert all(torch.equal(after[name], value.to(getattr(torch, dtype))) for name, value in scalars.items())


def test_the_residual_makes_up_for_a_rounded_adapter(tmp_path):
    source = tiny_model("mistral", "bfloat16")
    init(source, tmp_path, dtype="float32", adapter_dtype="bfloat16", rslora=True, alpha=3)
    assert {t.dtype for t in tensors_in(tmp_path / "adapter").values()} == {torch.bfloat16}
    assert {t.dtype for t in tensors_in(tmp_path / "residual").values()} == {torch.float32}
    assert load_model(tmp_path / "residual", "auto").dtype == torch.float32
    assert_reproduces(source, tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "verifier"),
    [
        ("qwen3_moe", {"expert_rank": 3, "ep": 2}, "megatron"),
        ("granitemoe", {"adapter_dtype": "float16"}, "megatron"),
        ("mixtral", {"expert_format": "fused"}, "megatron"),
        ("gpt2", {"ranks": 3}, "transformers"),
    ],
)
def test_experts_and_other_architectures(tmp_path, family, options, verifier):
    source = tiny_model(family)
    assert init(source, tmp_path, **options).verification.verifier == verifier
    assert_reproduces(source, tmp_path)
    before, after = tensors_in(source), tensors_in(tmp_path / "residual")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before if "router" in name or ".gate." in name)


@pytest.mark.parametrize(
    ("name", "value", "options", "error"),
    [
        ("model.layers.1.mlp.down_proj.weight", float("nan"), {"tp": 2}, ModelError),
        ("model.norm.weight", float("-inf"), {}, ModelError),
        ("model.embed_tokens.weight", 1e6, {"dtype": "float16"}, InvalidRequestError),
    ],
)
def test_a_bad_value_fails_by_name_and_publishes_nothing(tmp_path, name, value, options, error):
    source = shutil.copytree(tiny_model("llama"), tmp_path / "source")
    tensors = tensors_in(source)
    tensors[name].view(-1)[-1] = value
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(error, match=name):
        init(source, tmp_path / "output", **options)
    assert all(
        name.startswith((".pissa-work/", "checkpoint/")) and "tp" in options for name in files_in(tmp_path / "output")
    )
