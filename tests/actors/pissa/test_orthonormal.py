"""Init jobs with the orthonormal start, and what the manifest's version says."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.pissa.destination import existing_artifact
from pissa_serve.clients.cli.display import show_estimate, show_summary
from pissa_serve.clients.cli.recipe import build_request
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, VerificationError
from pissa_serve.clients.schemas.manifest import Manifest, SourceRecord
from tests.actors.formats.test_source import fingerprint_of
from tests.actors.pissa.jobs import files_in, init, load_adapted, load_model, logprobs, plan_for, run_plan, tensors_in
from tests.actors.pissa.test_destination import _spoil_before_verifying, flip_last_byte, kill_at, versions
from tests.actors.training.pool import assert_identical
from tests.ranks import run_ranks
from tests.recorded import FIXTURES
from tests.tiny_models import tiny_model


def orthonormal_plan(model, output, **settings):
    return plan_for(model, output, init="orthonormal", **settings)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    source, output = tiny_model("llama", shard_size="100KB"), tmp_path_factory.mktemp("orthonormal")
    plan = orthonormal_plan(source, output, alpha=12, layers=[1], tp=2)
    return source, output, plan, run_plan(plan)


def test_the_adapter_is_a_plain_lora_of_the_top_right_vectors(job):
    source, output, plan, _ = job
    weights, adapter = tensors_in(source), tensors_in(output / "adapter")
    for p in plan.projections:
        a, b = (adapter[f"base_model.model.{p.name}.lora_{factor}.weight"] for factor in "AB")
        top = torch.linalg.svd(weights[f"{p.name}.weight"].double()).Vh[:4]
        torch.testing.assert_close((a.double() @ top.T).abs(), torch.eye(4).double(), atol=1e-4, rtol=0)
        assert not b.any()
    original = logprobs(load_model(source))
    assert_identical(logprobs(load_adapted(source, output / "adapter")), original)
    assert_identical(logprobs(AutoPeftModelForCausalLM.from_pretrained(output / "adapter")), original)


def test_the_artifact_has_no_residual_and_says_so(job, capsys):
    _, output, plan, manifest = job
    assert files_in(output) == {*manifest.files, "manifest.json"} == {*plan.keys(), "manifest.json"}
    assert {path.name for path in output.iterdir()} == {"adapter", "checkpoint", "manifest.json"}
    assert Manifest.model_validate_json((output / "manifest.json").read_bytes()) == manifest
    assert (manifest.version, manifest.settings.dtype, manifest.verification.mean_error) == (2, None, 0)
    assert manifest.source.fingerprint == fingerprint_of(plan.source)
    assert SourceRecord.model_validate_json((output / "adapter/base_model.json").read_bytes()) == manifest.source
    index = read_index(plan.open_output().at("checkpoint"))
    assert (index.version, index.init, index.start_is_weight, index.base) == (2, "orthonormal", False, manifest.source)
    tensor_files = [file.size for key, file in manifest.files.items() if key.endswith(".safetensors")]
    assert plan.estimate().bytes_to_write == sum(tensor_files)
    readme = (output / "adapter/README.md").read_text()
    assert "onto the original model" in readme and "../residual" not in readme
    show_summary(manifest, str(output), False)
    assert "there is no residual" in capsys.readouterr().out


def test_a_repeat_is_answered_only_for_the_same_weights_and_start(job):
    source, output, _, manifest = job
    assert existing_artifact(orthonormal_plan(tiny_model("llama"), output, alpha=12, layers=[1])) == manifest
    with pytest.raises(ConflictError, match="other files"):
        existing_artifact(orthonormal_plan(tiny_model("llama", seed=1), output, alpha=12, layers=[1]))
    with pytest.raises(ConflictError, match="init orthonormal, not pissa"):
        existing_artifact(plan_for(source, output, alpha=12, layers=[1]))


def test_a_rerun_keeps_the_shards_and_still_knows_the_fingerprint(tmp_path):
    plan = orthonormal_plan(tiny_model("gpt2"), tmp_path, ranks=2)
    kill_at(plan, "verifying")
    flip_last_byte(tmp_path / "adapter/adapter_model.safetensors")
    before = versions(plan)
    assert run_plan(plan).source.fingerprint == fingerprint_of(plan.source)
    assert {key for key, now in versions(plan).items() if before[key] != now} == {"adapter/adapter_model.safetensors"}


def test_verification_catches_a_wrong_a(tmp_path):
    plan, file = orthonormal_plan(tiny_model("llama"), tmp_path), tmp_path / "adapter/adapter_model.safetensors"
    with pytest.raises(VerificationError, match=r"layers\.1\.mlp\.up_proj"):
        run_ranks(1, _spoil_before_verifying, plan, file, "1.mlp.up_proj.lora_A.weight")
    assert not files_in(tmp_path)


def test_a_dtype_for_the_residual_is_refused():
    with pytest.raises(InvalidRequestError, match="writes none"):
        build_request(None, {"model": "any", "rank": 4, "init": "Orthonormal", "dtype": "float32"})


def test_shared_experts_are_named_and_counted_once(tmp_path, capsys):
    plan = plan_for(tiny_model("qwen3_moe"), tmp_path, expert_sharing="outer", layers=[0], verify=False)
    manifest, estimate = run_plan(plan), plan.estimate()
    assert manifest.version == 2
    written = [file.size for key, file in manifest.files.items() if key.endswith(".safetensors")]
    assert estimate.bytes_to_write == sum(written) + sum(plan.source.side_files.values())
    show_estimate(estimate, False)
    show_summary(manifest, str(tmp_path), False)
    printed = capsys.readouterr().out
    assert "A of gate_proj, A of up_proj, B of down_proj" in printed and "energy of its layer's stack" in printed


def test_a_job_without_the_variants_writes_version_1_as_it_was_recorded(tmp_path):
    [path] = (FIXTURES / "v3").glob("bucket/store/tenants/*/init-jobs/*/manifest.json")
    recorded = json.loads(path.read_text())
    assert list(json.loads(Manifest.model_validate(recorded).model_dump_json())) == list(recorded)
    manifest = init(FIXTURES / "v3/bucket/model", tmp_path, rank=2, alpha=4)
    written = json.loads((tmp_path / "manifest.json").read_text())
    assert written["version"] == 1 and list(written) == list(recorded)
    assert list(written["matrices"][0]) == list(recorded["matrices"][0])
    assert list(written["verification"]) == list(recorded["verification"])
    assert written["settings"].keys() <= recorded["settings"].keys()
    assert {key: manifest.files[key].size for key in recorded["files"] if key.startswith("residual/model")} == {
        key: file["size"] for key, file in recorded["files"].items() if key.startswith("residual/model")
    }
    assert manifest.files.keys() == recorded["files"].keys() and manifest.source.fingerprint in path.read_text()
    torch.testing.assert_close(tensors_in(tmp_path / "residual"), tensors_in(path.with_name("residual")))
