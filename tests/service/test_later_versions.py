"""What was stored from database version 2 on, queued requests included. `tests/fixtures/record.py` made it."""

import json
from contextlib import suppress

import msgpack
import pytest
import torch
from safetensors.torch import load_file

from pissa_serve.actors.formats.checkpoint import CheckpointReader
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.storage.store import open_store, record_of
from pissa_serve.clients import Client
from pissa_serve.clients.errors import AuthenticationError
from pissa_serve.clients.schemas.manifest import Manifest
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.commands.data.restore import restore_backup
from pissa_serve.service.operations.audit import audit
from pissa_serve.service.records.database import Database
from tests.actors.pissa.jobs import load_adapted
from tests.actors.training.pool import describe
from tests.fixtures.record import (
    BATCH,
    CLIP_HIGH,
    KEY,
    LEARNING_RATE,
    LIMITS,
    PAUSE_REASON,
    REVOKED_KEY,
    ROLLOUTS,
    VARIANTS,
    copy,
)
from tests.pissa_server import Server
from tests.postgres import database_url
from tests.recorded import FIXTURES, facts, load_records


def artifact(version):
    return FIXTURES / f"v{version}/bucket/store/tenants/ann/init-jobs" / facts(version)["job"]


@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_recorded_results_are_those_of_peft_and_adamw(version):
    model = load_adapted(artifact(version) / "residual", artifact(version) / "adapter")
    factors = [factor.requires_grad_() for name, factor in model.named_parameters() if "lora_" in name]
    optimizer = torch.optim.AdamW(factors, LEARNING_RATE, (0.9, 0.95), weight_decay=0)

    def logprobs(datum):
        logits = model(input_ids=torch.tensor([datum.tokens])).logits[0]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(datum.targets), reduction="none")

    def ppo(datum):
        ratio, advantages = (logprobs(datum) - torch.tensor(datum.logprobs)).exp(), torch.tensor(datum.advantages)
        gains = torch.minimum(ratio * advantages, ratio.clamp(0.8, CLIP_HIGH) * advantages)
        return -(torch.tensor(datum.weights) * gains).sum()

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    losses = [step(-logprobs(BATCH[0]).sum()) for _ in range(2)]
    losses += [step(sum(map(ppo, ROLLOUTS))), -logprobs(BATCH[0]).sum().item()]
    recorded = [facts(version)["results"][name]["loss"] for name in ("first", "pending", "train_step", "forward")]
    assert recorded == pytest.approx(losses, rel=1e-5)


def numbers_in(result):
    if isinstance(result, dict | list):
        items = [result[name] for name in sorted(result)] if isinstance(result, dict) else result
        return [number for item in items for number in numbers_in(item)]
    return [] if isinstance(result, str | None) else [result]


@pytest.mark.records
def test_a_server_migrates_version_2_and_runs_what_was_queued(tmp_path, s3_client, database_kind):
    take_up(2, tmp_path, s3_client, database_kind)


@pytest.mark.parametrize("version", [3, 4])
def test_a_server_takes_up_later_versions_and_runs_what_was_queued(version, tmp_path, s3_client):
    take_up(version, tmp_path, s3_client, "sqlite")


@pytest.mark.parametrize("variant", VARIANTS)
def test_version_2_of_the_manifest_and_of_checkpoints_holds_the_factors_that_peft_has(variant):
    folder = FIXTURES / "v4/bucket/store/tenants/bob/init-jobs" / facts(4)["bob"][variant]
    manifest = Manifest.model_validate_json((folder / "manifest.json").read_bytes())
    index = read_index(store := open_store(str(folder / "checkpoint")))
    assert (manifest.version, index.version) == (2, 2)
    assert VARIANTS[variant].items() <= manifest.settings.model_dump().items()
    assert all(open_store(str(folder)).measure(name) == record for name, record in manifest.files.items())
    factors, reader = load_file(folder / "adapter/adapter_model.safetensors"), CheckpointReader(store, index)
    for projection in select_projections(describe(FIXTURES / "v4/bucket/experts")[1].projections, index.settings):
        for letter, factor in zip("AB", reader.read(projection, "weight"), strict=True):
            assert factor.equal(factors[f"base_model.model.{projection.name}.lora_{letter}.weight"])


def test_a_backup_with_the_recorded_index_is_restored(tmp_path):
    backup, index = tmp_path / "backup", json.loads((FIXTURES / "v3/backup.json").read_text())
    load_records(Settings(data_dir=backup), 3)
    copy(FIXTURES / "v3/bucket/store", backup / "store")
    index["files"]["pissa.db"] = record_of([(backup / "pissa.db").read_bytes()]).model_dump()
    del index["files"]["admin.key"]
    (backup / "backup.json").write_text(json.dumps(index))
    restore_backup(settings := Settings(data_dir=tmp_path / "data"), str(backup))
    assert audit(settings, Database(settings)) == (3, [], {})


def take_up(version, tmp_path, s3_client, database_kind):
    known, bucket = facts(version), f"s3://pissa-v{version}"
    results = known["results"]
    with suppress(s3_client.exceptions.BucketAlreadyOwnedByYou):
        s3_client.create_bucket(Bucket=f"pissa-v{version}")
    open_store(bucket).clear()
    copy(FIXTURES / f"v{version}/bucket", bucket)
    settings = Settings(data_dir=tmp_path / "data", database_url=database_url(tmp_path, database_kind))
    load_records(settings, version, None, "UPDATE parts SET created = datetime('now')")  # a part lasts only an hour

    variables = {"PISSA_STORE": f"{bucket}/store", "PISSA_RESULT_SECONDS": 10**9, "PISSA_API_REPLICAS": 1}
    with Server(tmp_path, database=database_kind, **variables) as server:

        def future(future_id):
            for _ in range(8):
                answer = server.request("GET", f"/v1/futures/{future_id}?wait=30", KEY)
                if answer.json().get("status", "queued") != "queued":
                    return answer.json()
            raise AssertionError(answer.text)

        with pytest.raises(AuthenticationError):
            Client(server.url, REVOKED_KEY).list_pools()
        client = Client(server.url, KEY)
        job = client.submit_init(f"{bucket}/model", rank=2, alpha=4, ranks=1, idempotency_key="first")
        assert (job.id, job.info().status) == (known["job"], "succeeded")
        downloaded = job.download(tmp_path / "copy") / "manifest.json"
        assert downloaded.read_bytes() == (artifact(version) / "manifest.json").read_bytes()
        [info], [checkpoint], [pool] = client.list_adapters(), client.list_checkpoints(), client.list_pools()
        assert (info.id, info.name, info.step, info.metadata) == (known["adapter"], "trained", 1, {"note": "é"})
        assert (checkpoint.id, checkpoint.name) == (known["checkpoint"], "with-pending-gradient")
        assert [(pause.tenant, pause.reason) for pause in pool.paused] == [("ann", PAUSE_REASON)]

        server.admin.resume_tenant(known["pool"], "ann")
        restored = client.create_adapter("tiny", checkpoint=checkpoint)
        assert restored.forward(BATCH).result().loss == pytest.approx(results["pending"]["loss"], rel=1e-5)
        for name, recorded in results.items():
            result = future(known["futures"][name])["result"]
            kept = {field: result[field] for field in recorded}
            assert numbers_in(kept) == pytest.approx(numbers_in(recorded), rel=1e-5), name
        assert future(known["futures"]["cancelled"])["error"]["code"] == "cancelled"
        assert [record.step for record in client.adapter(info.id).history()] == [1, 2, 3]

        if version >= 4:
            bob = Client(server.url, server.new_key("bob").key)
            assert LIMITS.items() <= bob.list_tenants()[0].model_dump().items()
            for origin in ({"checkpoint": checkpoint.id}, {"peft": known["bob"]["upload"]}):
                loss = bob.create_adapter("tiny", **origin).forward(BATCH).result().loss
                assert loss == pytest.approx(results["pending"]["loss"], rel=1e-5)

        body, binary = {"parts": {"batch": "uploaded", "count": 1}}, {"Content-Type": "application/msgpack"}
        sent = server.request("POST", f"/v1/adapters/{info.id}/forward", KEY, binary, content=msgpack.packb(body))
        assert future(sent.json()["id"])["result"]["loss"] == pytest.approx(results["forward"]["loss"], rel=1e-5)
