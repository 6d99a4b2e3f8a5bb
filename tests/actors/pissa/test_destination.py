"""Never overwriting, answering the same job, claims, resuming, and catching damage before it is published."""

import json
import os
import shutil
import time
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from pissa_serve.actors.formats import model_layout
from pissa_serve.actors.pissa import claim
from pissa_serve.actors.pissa.claim import Claim
from pissa_serve.actors.pissa.destination import existing_artifact
from pissa_serve.actors.pissa.distributed import run_distributed
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ArtifactError, ConflictError, StorageError, VerificationError
from tests.actors.pissa.jobs import assert_reproduces, files_in, init, plan_for, run_plan
from tests.ranks import run_ranks
from tests.ray_cluster import eventually
from tests.s3 import unfinished_uploads
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    output = tmp_path_factory.mktemp("published")
    return output, init(tiny_model("llama"), output, verify=False)


def test_the_same_job_is_answered_from_the_artifact(published):
    output, manifest = published
    before = {name: (output / name).stat().st_mtime_ns for name in files_in(output)}
    assert init(tiny_model("llama"), output, verify=False) == manifest
    respelled = {"alpha": 4, "dtype": "float32", "layers": [1, 0], "tp": 2, "verify": False}
    assert existing_artifact(plan_for(tiny_model("llama", shard_size="100KB"), output, **respelled)) == manifest
    assert {name: (output / name).stat().st_mtime_ns for name in files_in(output)} == before


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ({}, {"rank": 5}, "rank 4, not 5"),
        ({}, {"dtype": "bfloat16"}, "dtype float32, not bfloat16"),
        ({}, {"layers": [0]}, "other matrices"),
        ({}, {"verify": True}, "not verified"),
        ({"seed": 1}, {}, "other files"),
        ({"rms_norm_eps": 0.1}, {}, "other files"),
    ],
)
def test_a_different_job_is_refused(published, model, settings, message):
    with pytest.raises(ConflictError, match=message):
        existing_artifact(plan_for(tiny_model("llama", **model), published[0], **{"verify": False, **settings}))


def test_a_damaged_artifact_is_no_answer(published, tmp_path):
    output = shutil.copytree(published[0], tmp_path / "copy")
    (output / "adapter/adapter_model.safetensors").unlink()
    with pytest.raises(ArtifactError, match=r"adapter_model\.safetensors is missing"):
        existing_artifact(plan_for(tiny_model("llama"), output, verify=False))


def test_foreign_files_and_unwritable_places_are_refused(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/README.md").write_text("mine")
    with pytest.raises(ConflictError, match=r"such as adapter/README\.md"):
        init(tiny_model("llama"), tmp_path)
    with pytest.raises(StorageError, match="Cannot write"):
        existing_artifact(plan_for(tiny_model("llama"), tmp_path / "adapter/README.md"))
    assert files_in(tmp_path) == {"adapter/README.md"}


def test_a_live_claim_keeps_others_out(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.01)
    plan, file = plan_for(tiny_model("llama"), tmp_path), tmp_path / ".pissa-work/claim-1.json"
    with Claim(plan.open_output()):
        first = file.read_text()
        eventually(lambda: file.read_text() != first)
        with pytest.raises(ConflictError, match=f"process {os.getpid()}"):
            existing_artifact(plan)
    assert existing_artifact(plan) is None and not list(tmp_path.iterdir())


def test_a_silent_claim_of_another_machine_is_taken_over(tmp_path):
    store, file = open_store(str(tmp_path)), tmp_path / ".pissa-work/claim-1.json"
    with Claim(store) as old:
        elsewhere = json.loads(file.read_text()) | {"pid_space": "elsewhere", "pid": 2**22 + 1}
        file.write_text(json.dumps(elsewhere))
        with pytest.raises(ConflictError, match="Another job"):
            Claim(store).__enter__()
        file.write_text(json.dumps(elsewhere | {"heartbeat": time.time() - 61}))
        with Claim(store) as new:
            new.confirm()
            with pytest.raises(ConflictError, match="took over"):
                old.confirm()


def _die_at(plan, stage):
    run_distributed(plan, on_progress=lambda progress: progress.stage == stage and os._exit(1))


def kill_at(plan, stage):
    with pytest.raises((AssertionError, RuntimeError)):
        run_ranks(plan.layout.ranks, _die_at, plan, stage)
    return versions(plan)


def versions(plan):
    return {info.key: info.version for info in plan.open_output().list() if info.key.endswith(".safetensors")}


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("damaged", ["residual/model-00002", "checkpoint/shard-00001"])
def test_a_rerun_keeps_the_files_that_are_whole(tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(model_layout, "MIN_FILE_BYTES", 100_000)
    plan = plan_for(tiny_model("llama"), tmp_path, ranks=2)
    before = kill_at(plan, "verifying")
    assert not any(name.endswith(("manifest.json", "config.json", "checkpoint.json")) for name in files_in(tmp_path))
    [victim] = [key for key in before if key.startswith(damaged)]
    flip_last_byte(tmp_path / victim)
    (tmp_path / "adapter/.adapter_model.safetensors.0123.unfinished").touch()
    before = versions(plan)
    manifest = run_plan(plan)
    kept = {key for key, version in versions(plan).items() if before[key] == version}
    assert kept == (before.keys() - {victim} if "residual" in damaged else {"checkpoint/shard-00000.safetensors"})
    assert files_in(tmp_path) == {*manifest.files, "manifest.json"}
    assert_reproduces(tiny_model("llama"), tmp_path)


def test_a_rerun_that_deals_the_matrices_differently_does_not_mix_shards(tmp_path):
    plan = plan_for(tiny_model("llama"), tmp_path, ranks=2, verify=False)
    first, second = plan.tasks
    swapped = (replace(second, shard=first.shard), replace(first, shard=second.shard))
    kill_at(replace(plan, tasks=swapped), "publishing")
    flip_last_byte(tmp_path / "checkpoint" / first.shard)
    assert len({matrix.name for matrix in run_plan(plan).matrices}) == len(plan.projections)
    assert_reproduces(tiny_model("llama"), tmp_path)


@pytest.mark.parametrize("change", ["source", "settings"])
def test_a_changed_job_reuses_nothing(tmp_path, change):
    source, output = shutil.copytree(tiny_model("llama"), tmp_path / "source"), tmp_path / "output"
    kill_at(plan_for(source, output, verify=False), "publishing")
    if change == "source":
        shutil.copy(tiny_model("llama", seed=1) / "model.safetensors", source)
    manifest = init(source, output, verify=False, layers=[1] if change == "settings" else None)
    assert files_in(output) == {*manifest.files, "manifest.json"}
    assert_reproduces(source, output)


def _spoil_before_verifying(plan, path, name):
    def spoil(progress):
        if progress.stage == "verifying":
            tensors = {key: t * 1.01 if key.endswith(name) else t for key, t in load_file(path).items()}
            save_file(tensors, path)

    run_distributed(plan, on_progress=spoil)


@pytest.mark.parametrize(
    ("family", "file", "name"),
    [
        ("llama", "residual/model.safetensors", "1.mlp.down_proj.weight"),
        ("qwen3_moe", "adapter/adapter_model.safetensors", "down_proj.lora_B.weight"),
        ("gpt2", "adapter/adapter_model.safetensors", "0.attn.c_attn.lora_A.weight"),
    ],
)
def test_verification_catches_a_wrong_file(tmp_path, family, file, name):
    with pytest.raises(VerificationError, match="Nothing was published"):
        run_ranks(1, _spoil_before_verifying, plan_for(tiny_model(family), tmp_path), tmp_path / file, name)
    assert not files_in(tmp_path)


def test_from_s3_to_s3_through_a_failure(tmp_path, s3_bucket, s3_client, s3_proxy):
    source = open_store(f"{s3_bucket}/source")
    for path in tiny_model("qwen3_moe").iterdir():
        source.put(path.name, path.read_bytes())
    plan = plan_for(source.location, f"{s3_bucket}/output/", ep=2)
    output = plan.open_output()
    s3_proxy.spoil("503", "PUT", "/output/residual/model", times=100)
    with pytest.raises(StorageError, match=r"residual/model\.safetensors.*503"):
        run_plan(plan)
    assert "manifest.json" not in {info.key for info in output.list()}

    s3_proxy.spoil("503", "PUT", "manifest.json")
    s3_proxy.requests.clear()
    bucket = s3_bucket.removeprefix("s3://")
    s3_client.create_multipart_upload(Bucket=bucket, Key="output/residual/model.safetensors")
    manifest = run_plan(plan)
    written = [path for method, path in s3_proxy.requests if method == "PUT" and ".pissa-work" not in path]
    assert written[-1].endswith("manifest.json") and not any("shard" in path for path in written)
    assert {info.key for info in output.list()} == {*manifest.files, "manifest.json"}
    assert not unfinished_uploads(s3_client, output.location, plan.keys())
    for key, record in manifest.files.items():
        assert open_store(str(tmp_path)).write(key, output.stream(key)) == record
    assert_reproduces(tiny_model("qwen3_moe"), tmp_path)
