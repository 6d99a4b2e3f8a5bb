"""Uploads, shares, tenants' own limits and names, through the SDK and the commands."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from pissa_serve.clients import Client, Datum
from pissa_serve.clients.cli import build_app
from pissa_serve.clients.errors import (
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    QuotaError,
    TooLargeError,
)
from pissa_serve.clients.sdk import upload
from pissa_serve.service.records.team_tables import UploadRow
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.records
DATA = [Datum(tokens=[1, 17, 5], targets=[17, 5, 99])]


class Member(Client):
    def __init__(self, server, key=None):
        self.url, self.key, self.base = server.url, key or server.new_key().key, str(tiny_model("llama"))
        super().__init__(self.url, self.key)
        self.tenant = self.usage().caller

    def pissa(self, *words):
        variables = {"PISSA_SERVER": self.url, "PISSA_API_KEY": self.key}
        result = CliRunner().invoke(build_app(), list(map(str, words)), env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout.strip()


def loss_of(adapter):
    return adapter.forward(DATA).result().loss


@pytest.fixture
def own_adapter(tmp_path):
    """A folder that PEFT saved, and its loss."""
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model("llama")), config)
    model.save_pretrained(tmp_path / "mine")
    logits = model(torch.tensor([DATA[0].tokens])).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(DATA[0].targets), reduction="sum")
    return tmp_path / "mine", loss.item()


def test_an_interrupted_upload_goes_on_and_gives_pefts_model(server, own_adapter, monkeypatch):
    (folder, expected), ann, read, offsets = own_adapter, Member(server), upload._read, []

    def fail(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(upload, "_read", fail)
        ann.upload_adapter(ann.base, folder)
    with server.records() as session:
        row = session.query(UploadRow).filter_by(tenant=ann.tenant).one()
        row.piece_bytes, upload_id = 1000, row.id
    size = sum((folder / name).stat().st_size for name in ("adapter_config.json", "adapter_model.safetensors"))
    assert ann.usage().tenants[0].stored_bytes == size
    with pytest.raises(ConflictError, match="not been finished"):
        ann.create_adapter(ann.base, peft=upload_id)

    route = f"/v1/uploads/{upload_id}/files/adapter_model.safetensors"
    assert server.request("PUT", f"{route}/1", ann.key, content=b"short").status_code == 422
    assert server.request("PUT", f"{route}/99", ann.key, content=bytes(1000)).status_code == 404
    assert server.request("PUT", f"{route}/1", ann.key, content=bytes(1000)).status_code == 204
    assert server.request("POST", f"/v1/uploads/{upload_id}/finish", ann.key).status_code == 409
    with pytest.raises(InvalidRequestError, match="safetensors does not have the hash"):
        ann.upload_adapter(ann.base, folder)

    monkeypatch.setattr(upload, "_read", lambda path, *span: offsets.append(path.name) or read(path, *span))
    made = ann.pissa("adapters", "upload", ann.base, folder, "--name", "mine")
    assert set(offsets) == {"adapter_model.safetensors"} and len(offsets) > 2
    assert loss_of(ann.adapter(made)) == pytest.approx(expected, rel=1e-5)
    offsets.clear()
    assert loss_of(ann.upload_adapter(ann.base, folder)) == pytest.approx(expected, rel=1e-5) and not offsets

    with pytest.raises(NotFoundError):
        Member(server).create_adapter(ann.base, peft=upload_id)
    assert server.request("DELETE", f"/v1/uploads/{upload_id}", ann.key).status_code == 204
    eventually(lambda: not list(server.data_dir.glob(f"store/tenants/{ann.tenant}/uploads/*/*")))
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(InvalidRequestError, match="safe_serialization"):
        ann.upload_adapter(ann.base, folder)


def test_a_shared_checkpoint_is_read_but_not_changed_until_it_is_taken_back(server, tmp_path):
    ann, bob, eve = Member(server), Member(server), Member(server)
    adapter = ann.create_adapter(ann.base, rank=2, name="tutor")
    adapter.train_step(DATA, learning_rate=0.01)
    saved, expected = adapter.save("best").result(), loss_of(adapter)
    with pytest.raises(NotFoundError, match="no tenant 'nobody'"):
        ann.share(saved, "nobody")
    assert ann.pissa("shares", "add", "tutor@best", bob.tenant) == saved.id == ann.share(saved, bob.tenant).record
    assert bob.list_shares()[0] == ann.list_shares()[0] and bob.tenant in bob.pissa("shares", "list")

    taken = bob.create_adapter(bob.base, checkpoint=saved.id)
    scores = bob.sampler(bob.base, saved).sample([1, 17, 5, 99], max_tokens=1, prompt_logprobs=True).result()
    assert [loss_of(taken), -sum(scores.prompt_logprobs[1:])] == pytest.approx([expected] * 2, rel=1e-5)
    assert (bob.download_checkpoint(saved, tmp_path) / "checkpoint.json").exists() and bob.model(saved.id)
    for refused in (
        lambda: bob.delete_checkpoint(saved),
        lambda: bob.share(saved, eve.tenant),
        lambda: bob.unshare(saved, bob.tenant),
        lambda: bob.adapter(adapter.id).info(),
        lambda: eve.checkpoint(saved.id),
    ):
        with pytest.raises(NotFoundError):
            refused()

    ann.pissa("shares", "remove", saved.id, bob.tenant)
    with pytest.raises(NotFoundError):
        bob.create_adapter(bob.base, checkpoint=saved.id)
    assert loss_of(taken) == pytest.approx(expected, rel=1e-5)
    ann.pissa("shares", "add", saved.id, "--all")
    assert eve.checkpoint(saved.id) == saved
    ann.delete_checkpoint(saved)
    assert saved.id not in {share.record for share in eve.list_shares()}


def test_a_shared_job_gives_its_artifact_and_nothing_that_a_link_leads_to(server, finished_job, tmp_path):
    job, key = finished_job
    owner, bob = Member(server, key), Member(server)
    owner.share(job, bob.tenant)
    shared = bob.init_job(job.id)
    assert shared.manifest() == job.manifest() and bob.create_adapter(bob.base, job=job.id).info().init == "pissa"
    for refused in (shared.logs, shared.cancel, shared.delete):
        with pytest.raises(NotFoundError):
            refused()
    index = Path(job.info().output, "checkpoint/checkpoint.json")
    shutil.move(index, tmp_path / "elsewhere")
    try:
        index.symlink_to(tmp_path / "elsewhere")
        with pytest.raises(ForbiddenError):
            bob.create_adapter(bob.base, job=job.id)
        assert (
            server.request("GET", f"/v1/init-jobs/{job.id}/files/checkpoint/checkpoint.json", bob.key).status_code
            == 403
        )
    finally:
        index.unlink()
        shutil.move(tmp_path / "elsewhere", index)
        owner.unshare(job, bob.tenant)


def test_a_tenants_limits_change_while_the_server_runs(server, own_adapter):
    ann, bob, admin = Member(server), Member(server), Member(server, server.key)
    adapter = ann.create_adapter(ann.base, rank=2)
    admin.pissa("tenants", "set", ann.tenant, "--max-adapters", 1, "--max-queued-tokens", 2, "--weight", 3)
    changed = admin.set_tenant(ann.tenant, max_stored_bytes=100)
    assert ann.list_tenants() == (changed,) and (changed.max_adapters, changed.weight) == (1, 3)
    with pytest.raises(QuotaError, match="has 1 adapters"):
        ann.create_adapter(ann.base, rank=2)
    with pytest.raises(TooLargeError, match="may queue 2"):
        adapter.forward(DATA)
    with pytest.raises(QuotaError, match="of its 100 bytes"):
        ann.upload_adapter(ann.base, own_adapter[0])
    assert loss_of(bob.create_adapter(bob.base, rank=2)) > 0

    admin.pissa("tenants", "set", ann.tenant, "--reset", "--weight", 2)
    assert [info["changed"] for info in json.loads(ann.pissa("tenants", "list", "--json"))] == [["weight"]]
    assert loss_of(adapter) > 0
    assert ann.pissa("usage").splitlines()[1].split()[:7] == [ann.tenant, "0", "3", "0", "0", "0", "1"]
    assert json.loads(ann.pissa("usage", "--until", "2020-01-01", "--json"))[0]["forward_tokens"] == 0
    with pytest.raises(NotFoundError, match="no tenant"):
        admin.set_tenant("nobody", weight=2)


def test_a_name_stands_for_an_id(server):
    ann, bob = Member(server), Member(server)
    made, named = ann.create_adapter(ann.base, rank=2, name="é @ one/two"), ann.adapter("é @ one/two")
    named.train_step(DATA, learning_rate=0.01)
    saved = named.save("a@b").result()
    assert (named.info().id, len(named.history())) == (made.id, 1)
    assert ann.list_checkpoints("é @ one/two") == [saved] == [ann.checkpoint("é @ one/two@a@b")]
    assert loss_of(ann.create_adapter(ann.base, checkpoint=f"{made.id}@a@b")) == pytest.approx(loss_of(made))
    samplers = ann.sampler(ann.base, "é @ one/two@a@b"), named.sampler(in_flight=True)
    first, second = (each.sample([1], max_tokens=2, seed=0).result().samples[0] for each in samplers)
    assert first.logprobs == pytest.approx(second.logprobs, abs=1e-5)
    for refused in (bob.adapter(named.id).info, lambda: bob.create_adapter(bob.base, checkpoint=f"{made.id}@a@b")):
        with pytest.raises(NotFoundError):
            refused()
    named.save("a@b", format="sampler").result()
    with pytest.raises(InvalidRequestError, match="names several checkpoints"):
        ann.delete_checkpoint("é @ one/two@a@b")
    assert ann.pissa("adapters", "delete", "é @ one/two") == f"Deleted {made.id}."
    [pool] = [pool for pool in ann.list_pools() if pool.name == ann.base]
    assert server.admin.resume_tenant(pool.name, ann.tenant).id == pool.id
