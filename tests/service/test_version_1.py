"""What version 1 stored, which every later release must open. `tests/fixtures/record.py` says how it was made."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pissa_serve.actors.formats.checkpoint import CheckpointReader
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.pissa.destination import existing_artifact
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients import Client
from pissa_serve.clients.errors import AuthenticationError
from pissa_serve.service.base.settings import Settings
from tests.actors.pissa.jobs import assert_reproduces, load_adapted, plan_for
from tests.fixtures.record import BATCH, KEY, LEARNING_RATE, REVOKED_KEY, copy
from tests.pissa_server import Server
from tests.postgres import database_url
from tests.recorded import load_records

V1 = Path(__file__).parents[1] / "fixtures/v1"
FACTS = json.loads((V1 / "facts.json").read_text())
MODEL = V1 / "bucket/model"
ARTIFACT = V1 / "bucket/store/tenants/ann/init-jobs" / FACTS["job"]
CHECKPOINT = V1 / "bucket/store/tenants/ann/checkpoints" / FACTS["checkpoint"]


def test_the_artifact_answers_the_same_job_and_reproduces_its_model():
    manifest = existing_artifact(plan_for(MODEL, ARTIFACT, rank=2, alpha=4))
    assert (manifest.version, manifest.source.model, len(manifest.matrices)) == (1, "s3://pissa-v1/model", 14)
    for name, record in manifest.files.items():
        assert hashlib.sha256((ARTIFACT / name).read_bytes()).hexdigest() == record.sha256
    weights = load_file(MODEL / "model.safetensors")
    for matrix in manifest.matrices:
        expected = torch.linalg.svdvals(weights[f"{matrix.name}.weight"].double())[:2]
        assert matrix.singular_values == pytest.approx(expected.tolist(), rel=1e-5)
    assert_reproduces(MODEL, ARTIFACT)


def test_the_checkpoint_holds_what_peft_and_adamw_reach_from_the_artifact():
    model = load_adapted(ARTIFACT / "residual", ARTIFACT / "adapter")
    factors = {name: factor.requires_grad_() for name, factor in model.named_parameters() if "lora_" in name}
    start = {name: factor.detach().clone() for name, factor in factors.items()}
    optimizer = torch.optim.AdamW(factors.values(), LEARNING_RATE, (0.9, 0.95), weight_decay=0)

    def backward():
        optimizer.zero_grad()
        logits = model(input_ids=torch.tensor([BATCH[0].tokens])).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(BATCH[0].targets), reduction="sum")
        loss.backward()
        return loss.item()

    losses = [backward()]
    optimizer.step()
    losses.append(backward())
    index = read_index(store := open_store(str(CHECKPOINT)))
    assert (index.step, index.init, set(index.kinds)) == (
        1,
        "pissa",
        {"weight", "exp_avg", "exp_avg_sq", "start", "grad"},
    )
    reader = CheckpointReader(store, index)
    for projection in select_projections(plan_for(MODEL, None, rank=2).architecture.projections, index.settings):
        for side, letter in enumerate("AB"):
            factor = factors[name := f"base_model.model.{projection.name}.lora_{letter}.default.weight"]
            expected = {"weight": factor.detach(), "start": start[name], "grad": factor.grad, **optimizer.state[factor]}
            for kind in index.kinds:
                error = (reader.read(projection, kind)[side] - expected[kind]).norm()
                assert error <= 1e-4 * expected[kind].norm(), (name, kind)
    optimizer.step()
    assert [*losses, backward()] == pytest.approx(FACTS["losses"], rel=1e-5)


@pytest.fixture(scope="module")
def bucket(s3_client):
    s3_client.create_bucket(Bucket="pissa-v1")
    return "s3://pissa-v1"


@pytest.mark.records
def test_a_server_takes_up_the_database(tmp_path, bucket, database_kind):
    open_store(bucket).clear()
    copy(V1 / "bucket", bucket)
    load_records(Settings(data_dir=tmp_path / "data", database_url=database_url(tmp_path, database_kind)), 1)

    with Server(tmp_path, database=database_kind, PISSA_STORE=f"{bucket}/store", PISSA_API_REPLICAS=1) as server:
        with pytest.raises(AuthenticationError):
            Client(server.url, REVOKED_KEY).list_pools()
        client = Client(server.url, KEY)
        job = client.submit_init("s3://pissa-v1/model", rank=2, alpha=4, ranks=1, idempotency_key="first")
        assert (job.id, job.info().status) == (FACTS["job"], "succeeded") and "14 matrices" in job.logs()
        assert (job.download(tmp_path / "copy") / "manifest.json").read_bytes() == (
            ARTIFACT / "manifest.json"
        ).read_bytes()
        [info], [checkpoint] = client.list_adapters(), client.list_checkpoints()
        assert (info.id, info.name, info.step, info.metadata) == (FACTS["adapter"], "trained", 1, {"note": "é"})
        assert (checkpoint.id, checkpoint.name) == (FACTS["checkpoint"], "with-pending-gradient")

        for adapter in (client.adapter(info.id), client.create_adapter("tiny", checkpoint=checkpoint)):
            before, step, after = adapter.forward(BATCH), adapter.optim_step(LEARNING_RATE), adapter.forward(BATCH)
            assert (step.result().step, step.result().grad_norm) == (2, pytest.approx(FACTS["grad_norm"], rel=1e-5))
            assert [before.result().loss, after.result().loss] == pytest.approx(FACTS["losses"][1:], rel=1e-5)
        fresh = client.create_adapter("tiny", job=job)
        assert fresh.forward(BATCH).result().loss == pytest.approx(FACTS["losses"][0], rel=1e-5)
