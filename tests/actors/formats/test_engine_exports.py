"""Each engine's layout, read back here as that engine reads it. `scripts/check-engines` uses the engines themselves."""

import dataclasses
import json
import re

import gguf
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from pissa_serve.actors.adapters.export import export_merged
from pissa_serve.actors.formats.fingerprint import fingerprint, tensor_digests
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.clients.errors import InvalidRequestError
from tests.actors.pissa.jobs import load_adapted, load_model, logprobs, tensors_in
from tests.engines.adapters import RandomAdapter, command_in, model_of
from tests.engines.gguf_models import gguf_tensors

SHARED = {"expert_sharing": "outer", "multiple": 2}
EXPERTS = "model.layers.1.mlp.experts"


def read(folder):
    """The configuration, and A and the scaled B by path."""
    config, tensors = json.loads((folder / "adapter_config.json").read_text()), tensors_in(folder)
    paths = {re.fullmatch(r"base_model\.model\.(.*)\.lora_[AB]\.weight", key)[1] for key in tensors}
    scale, key = config["lora_alpha"] / config["r"], "base_model.model.{}.lora_{}.weight".format
    return config, {path: (tensors[key(path, "A")], scale * tensors[key(path, "B")]) for path in paths}


def assert_changes(found, adapter):
    """Whatever was not trained is zero."""
    zeros = {name: torch.zeros_like(change) for name, change in found.items()}
    torch.testing.assert_close(found, zeros | adapter.changes, atol=1e-6, rtol=0)


def unstacked(factors):
    """ΔW by projection. An expert axis of 1 is broadcast."""
    changes = {}
    for path, (a, b) in factors.items():
        block, _, target = path.rpartition(".")
        product = b @ a
        changes |= {path: product} if a.ndim == 2 else {f"{block}.{e}.{target}": m for e, m in enumerate(product)}
    return changes


def flags(folder, program):
    return " ".join(command_in(folder, program)).partition("--enable-lora ")[2].rpartition(" --lora-")[0]


@pytest.mark.parametrize("settings", [{}, {"targets": ["down_proj"], "expert_rank": 2}])
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_sglang_gets_a_shared_factor_once_and_vllm_and_peft_get_copies(tmp_path, family, settings):
    adapter = RandomAdapter(model_of(family), **SHARED, **settings)
    config, factors = read(adapter.export(tmp_path / "sglang", "sglang"))
    assert_changes(unstacked(factors), adapter)
    rank = config["r"]
    shapes = {path.rpartition(".")[2]: (a.shape, b.shape) for path, (a, b) in factors.items() if ".experts." in path}
    assert shapes.pop("down_proj") == ((8, rank, 32), (1, 64, rank))
    assert shapes == ({} if settings else dict.fromkeys(("gate_proj", "up_proj"), ((1, rank, 64), (8, 32, rank))))
    assert {"gate_up_proj", "down_proj"} <= set(config["target_modules"])
    assert flags(tmp_path / "sglang", "sglang").endswith("--lora-strict-loading --experts-shared-outer-loras")

    assert_changes(unstacked(read(adapter.export(tmp_path / "vllm", "vllm"))[1]), adapter)
    adapted = load_adapted(adapter.model, adapter.export(tmp_path / "peft", "peft"))
    torch.testing.assert_close(logprobs(adapted), logprobs(adapter.trained_model(tmp_path)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "rank", "limit"),
    [
        ({"rank": 5, "expert_rank": 2, "multiple": 2}, 10, 16),
        ({"expert_rank": 9, "rslora": True}, 9, 16),
        ({"targets": ["down_proj"]}, 3, 8),
        ({"targets": ["experts.3.up_proj"]}, 3, 8),
    ],
)
def test_vllm_gets_every_projection_of_every_expert_and_one_scale(tmp_path, settings, rank, limit):
    adapter = RandomAdapter(model_of("qwen3_moe"), **settings)
    config, factors = read(adapter.export(tmp_path, "vllm"))
    assert_changes(unstacked(factors), adapter)
    assert {f"{EXPERTS}.{e}.{part}_proj" for e in range(8) for part in ("gate", "up", "down")} <= factors.keys()
    assert (config["r"], config["rank_pattern"], config["alpha_pattern"]) == (rank, {}, {})
    assert flags(tmp_path, "vllm") == f"--max-lora-rank {limit}"


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_export_for_vllm_names_the_layers_as_the_class_with_the_tower_does(tmp_path, family):
    adapter = RandomAdapter(model_of(family), multiple=2)
    _, factors = read(adapter.export(tmp_path / "vllm", "vllm"))
    assert all(path.startswith("model.language_model.layers.") for path in factors)
    fused = {path.partition(".mlp.")[2] for path in factors if ".experts" in path}
    assert fused == ({"experts", "experts.base_layer"} if family == "qwen3_5_moe" else set())
    adapted = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(adapter.model), tmp_path / "vllm")
    torch.testing.assert_close(logprobs(adapted), logprobs(adapter.trained_model(tmp_path)), atol=1e-4, rtol=0)


def test_sglang_gets_one_rank_and_all_that_it_computes_as_one(tmp_path):
    adapter = RandomAdapter(model_of("qwen2_moe"), targets=["q_proj", "up_proj", "lm_head"], layers=[1], expert_rank=5)
    config, factors = read(adapter.export(tmp_path, "sglang"))
    assert_changes(unstacked(factors), adapter)
    assert {path.removeprefix("model.layers.1.") for path in factors} == {
        *(f"self_attn.{part}_proj" for part in "qkv"),
        *(f"mlp.{block}.{part}_proj" for block in ("experts", "shared_expert") for part in ("gate", "up")),
        "lm_head",
    }
    assert {a.shape[-2] for a, _ in factors.values()} == {config["r"]} == {5}
    assert flags(tmp_path, "sglang") == "--max-lora-rank 5 --lora-strict-loading --disable-shared-experts-fusion"


def test_sglang_gets_a_delta_nets_input_in_four_parts(tmp_path):
    adapter = RandomAdapter(model_of("qwen3_5"), targets=["in_proj_qkv"])
    config, factors = read(adapter.export(tmp_path, "sglang"))
    changes, path = unstacked(factors), "model.layers.0.linear_attn.in_proj_"
    parts = [changes.pop(path + letter) for letter in "qkv"]
    assert ([len(part) for part in parts], list(changes)) == ([32, 32, 96], [path + "z"])
    assert_changes(changes | {path + "qkv": torch.cat(parts)}, adapter)
    assert config["target_modules"] == ["in_proj_qkvz"]


def test_sglang_gets_the_gate_of_gpt_oss_before_its_up(tmp_path):
    adapter = RandomAdapter(model_of("gpt_oss"), targets=["gate_up_proj"])
    changes = unstacked(read(adapter.export(tmp_path, "sglang"))[1])
    assert_changes({name: torch.stack(m.chunk(2), 1).flatten(0, 1) for name, m in changes.items()}, adapter)


def read_gguf(folder):
    reader = gguf.GGUFReader(folder / "adapter.gguf")
    tensors = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    names = {name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")}
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return fields, {name: tensors[f"{name}.lora_b"] @ tensors[f"{name}.lora_a"] for name in names}


@pytest.mark.parametrize(
    ("family", "architecture", "settings"),
    [
        ("mistral", "llama", {"targets": ["q_proj", "k_proj", "v_proj", "lm_head"], "multiple": 2}),
        ("qwen2_moe", "qwen2moe", {"expert_rank": 2}),
        ("granitemoe", "granitemoe", SHARED),
        ("qwen3_5_text", "qwen35", {}),
        ("gpt_oss", "gpt-oss", {}),
        ("phi3", "phi3", {}),
    ],
)
def test_a_gguf_adapter_is_the_difference_of_the_converted_models(tmp_path, family, architecture, settings):
    adapter = RandomAdapter(model_of(family), **settings)
    fields, found = read_gguf(adapter.export(tmp_path / "adapter", "llama.cpp"))
    before, after = (gguf_tensors(model) for model in (load_model(adapter.model), adapter.trained_model(tmp_path)))
    expected = {name: after[name] - before[name] for name in before if not after[name].equal(before[name])}
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    assert list(fields.values()) == [architecture, "adapter", "lora", 0.0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_gguf_adapter_in_16_bits(tmp_path, dtype):
    adapter = RandomAdapter(model_of("llama"))
    wide, narrow = (adapter.export(tmp_path / each, "llama.cpp", dtype=each) for each in ("float32", dtype))
    torch.testing.assert_close(read_gguf(narrow)[1], read_gguf(wide)[1], atol=1e-2, rtol=0)
    assert (narrow / "adapter.gguf").stat().st_size < 0.6 * (wide / "adapter.gguf").stat().st_size


@pytest.mark.parametrize(
    ("engine", "family", "settings", "reason"),
    [
        ("vllm", "mistral", {"targets": ["q_proj", "lm_head"]}, "vLLM cannot apply an adapter to lm_head of a mistral"),
        ("vllm", "phi3", {}, "qkv_proj of a phi3"),
        ("vllm", "llama", {"rank": 32, "multiple": 17}, "up to 512, and this adapter needs 544"),
        ("sglang", "qwen3_5", {}, "in_proj_b, in_proj_a of a qwen3_5"),
        ("sglang", "smollm3", {}, "No adapter layout is known to work in SGLang"),
        ("llama.cpp", "llama", {"targets": ["lm_head"]}, "tied to the embeddings"),
        ("llama.cpp", "deepseek_v3", {}, "No adapter layout is known to work in llama.cpp"),
    ],
)
def test_what_an_engine_would_drop_is_refused_before_anything_is_written(tmp_path, engine, family, settings, reason):
    with pytest.raises(InvalidRequestError, match=f"{reason}.*Export a merged model"):
        RandomAdapter(model_of(family), **settings).export(tmp_path, engine)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "settings", "vllm", "sglang"),
    [
        ("llama", {"rank": 9, "multiple": 2}, "--max-lora-rank 32", "--max-lora-rank 18 --lora-strict-loading"),
        ("qwen3", {"targets": ["q_proj", "lm_head"]}, "--max-lora-rank 8 --enable-lora-embedding-modules", ""),
        ("mistral", {"targets": ["lm_head"]}, "", "--max-lora-rank 3 --lora-strict-loading"),
        ("qwen3_moe", {"rank": 5}, "--max-lora-rank 16", ""),
        ("qwen3_moe", {"targets": ["down_proj"]}, "", ""),
        ("granitemoe", {}, "", ""),
        ("qwen3_5", {}, "", ""),
    ],
)
def test_the_readme_for_peft_gives_a_command_only_where_that_loads_it_all(tmp_path, family, settings, vllm, sglang):
    RandomAdapter(model_of(family), **settings).export(tmp_path, "peft")
    assert (flags(tmp_path, "vllm"), flags(tmp_path, "sglang")) == (vllm, sglang)
    assert "after 7 optimizer steps" in (tmp_path / "README.md").read_text()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_tied_head_merges_to_the_trained_model_by_our_merge_and_by_the_readmes(tmp_path):
    adapter = RandomAdapter(model_of("llama"), targets=["lm_head", "v_proj"])
    expected, source = logprobs(adapter.trained_model(tmp_path)), adapter.source
    readme = (adapter.export(tmp_path / "adapter", "peft") / "README.md").read_text()
    loading, merging = re.findall(
        r"```python\n(.*?)```", readme.replace("THIS_FOLDER", str(tmp_path / "adapter")), re.S
    )
    exec(loading + merging, scope := {})
    scope["model"].save_pretrained(tmp_path / "by-peft")

    base = source.record(fingerprint(source.tensors, tensor_digests(TensorReader(source.files, source.tensors))))
    export_merged(dataclasses.replace(adapter.update, base=base), source, adapter.architecture, str(tmp_path / "ours"))
    for folder in ("by-peft", "ours"):
        torch.testing.assert_close(logprobs(load_model(tmp_path / folder)), expected, atol=1e-4, rtol=0)
    assert "after 7 optimizer steps" in (tmp_path / "ours/README.md").read_text()

    careless = load_adapted(adapter.model, tmp_path / "adapter").merge_and_unload()
    assert (logprobs(careless) - expected).abs().max() > 0.1  # or the README's warning can go
