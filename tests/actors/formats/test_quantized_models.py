"""Whole quantized models: as transformers loads them, and against their twins in floats."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pissa_serve.actors.adapters.export import export_merged
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.pissa.distributed import run_distributed
from pissa_serve.clients.errors import ModelError
from tests.actors.formats.test_source import fingerprint_of
from tests.actors.pissa.jobs import assert_reproduces, init, load_model, plan_for, tensors_in
from tests.actors.training.pool import assert_identical, batch, describe, read_state, run_pool, spec
from tests.quantized_models import Fp8, Int4, Mxfp4, quantized_twins, save_tensors
from tests.ranks import run_ranks
from tests.tiny_models import tiny_model

GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
RAGGED = Fp8((24, 40))
"""Its blocks divide no matrix, and every tensor-parallel cut goes through one."""


def loaded_by_transformers(quantized, dtype):
    config = AutoConfig.from_pretrained(quantized)
    config.quantization_config["dequantize"] = True
    return AutoModelForCausalLM.from_pretrained(quantized, config=config, dtype=dtype).state_dict()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "config", "scheme"),
    [("qwen3_moe", {}, Fp8()), ("llama", {}, Fp8(None)), ("gpt_oss", GPT_OSS, Mxfp4()), ("qwen3", {}, Int4())],
)
def test_the_numbers_are_those_that_transformers_loads(tmp_path, family, config, scheme, dtype):
    quantized, _ = quantized_twins(tiny_model(family, "bfloat16", **config), scheme, tmp_path)
    source = resolve_source(str(quantized))
    reader = TensorReader(source.files, source.tensors)
    save_tensors(tmp_path / "ours", {name: reader.read(name) for name in source.tensors})
    (tmp_path / "ours/config.json").write_text(json.dumps(source.config))
    assert_identical(load_model(tmp_path / "ours", dtype).state_dict(), loaded_by_transformers(quantized, dtype))


def run_plans(plans):
    return [run_distributed(plan) for plan in plans]


@pytest.mark.parametrize(
    ("family", "config", "scheme", "settings"),
    [
        ("qwen3_moe", {}, RAGGED, {"tp": 2, "etp": 2, "layers": [0]}),
        ("gpt_oss", GPT_OSS, Mxfp4(), {"ranks": 2, "layers": [1]}),
        ("llama", {}, Int4(), {"tp": 2, "targets": ["q_proj", "down_proj"]}),
    ],
    ids=["FP8", "MXFP4", "INT4"],
)
def test_an_init_job_equals_that_on_the_twin(tmp_path, family, config, scheme, settings):
    quantized, twin = quantized_twins(tiny_model(family, **config), scheme, tmp_path)
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    plans = [plan_for(quantized, ours, **settings), plan_for(twin, theirs, dtype="float32", verify=False, **settings)]
    manifest, _ = run_ranks(2, run_plans, plans)[0]
    assert_identical(tensors_in(ours / "adapter"), tensors_in(theirs / "adapter"))
    assert_identical(tensors_in(ours / "residual"), {n: t.float() for n, t in tensors_in(theirs / "residual").items()})
    assert (ours / "residual/config.json").read_text() == (theirs / "residual/config.json").read_text()
    assert_reproduces(twin, ours)
    assert manifest.verification.mean_error < 1e-5
    assert manifest.source.fingerprint == fingerprint_of(plans[0].source)
    written = [record.size for key, record in manifest.files.items() if key.endswith(".safetensors")]
    assert plans[0].estimate().bytes_to_write == sum(written) + sum(plans[0].source.side_files.values())


def test_a_residual_has_the_dtype_of_the_config_and_answers_a_repeated_job(tmp_path):
    quantized, twin = quantized_twins(tiny_model("llama", "bfloat16"), RAGGED, tmp_path)
    manifest = init(quantized, tmp_path / "job", layers=[0])
    residual = tensors_in(tmp_path / "job/residual")
    assert {tensor.dtype for tensor in residual.values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "job/residual").dtype == torch.bfloat16
    untargeted = "model.layers.1.mlp.up_proj.weight"
    assert_identical(residual[untargeted], tensors_in(twin)[untargeted].bfloat16())
    assert "FP8 weights were dequantized" in (tmp_path / "job/residual/README.md").read_text()
    assert init(shutil.copytree(quantized, tmp_path / "moved"), tmp_path / "job", layers=[0]) == manifest


def test_a_scale_that_is_not_finite_names_its_tensor(tmp_path):
    quantized, _ = quantized_twins(tiny_model("llama"), RAGGED, tmp_path, files=1)
    tensors, name = {n: t.clone() for n, t in tensors_in(quantized).items()}, "model.layers.1.mlp.up_proj.weight"
    tensors[f"{name}_scale_inv"][-1, -1] = torch.nan
    save_tensors(quantized, tensors)
    with pytest.raises(ModelError, match=f"{name} holds NaN"):
        init(quantized, tmp_path / "job", layers=[0], verify=False)


def train_from_pissa(pool):
    pool.create("adapter", spec("pissa"))
    for step in range(2):
        pool.train("adapter", batch(step))
    return pool.save("adapter"), pool.base.fingerprint


@pytest.mark.parametrize(
    ("family", "scheme", "layout"),
    [("qwen3_moe", Int4(), {"ep": 2}), ("llama", RAGGED, {"tp": 2}), ("gpt_oss", Mxfp4(), {"etp": 2})],
    ids=["INT4", "FP8", "MXFP4"],
)
def test_training_and_its_merged_export_equal_those_on_the_twin(tmp_path, family, scheme, layout):
    results = []
    for model in quantized_twins(tiny_model(family), scheme, tmp_path):
        checkpoint, fingerprint = run_pool(model, tmp_path, train_from_pissa, layout=layout)
        assert fingerprint == fingerprint_of(resolve_source(str(model)))
        merged = tmp_path / f"merged-{model.name}"
        export_merged(checkpoint, *describe(model), str(merged), "float16")
        results.append((read_state(checkpoint), tensors_in(merged), (merged / "config.json").read_text()))
    ours, theirs = results
    assert_identical(ours[:2], theirs[:2])
    assert ours[2] == theirs[2]
