"""`pissa convert`, and a tenant that continues from an adapter which PEFT trained on a job's residual."""

import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients import Client
from pissa_serve.clients.cli import build_app
from pissa_serve.clients.errors import ArtifactError, ConflictError, ForbiddenError, InvalidRequestError, NotFoundError
from tests.actors.adapters.elsewhere import artifact, on_residual, trained
from tests.actors.pissa.jobs import files_in, load_adapted, logprobs
from tests.actors.training.pool import batch
from tests.service.pools.test_training import joined, scores
from tests.tiny_models import tiny_model


def run(*arguments, **variables):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command_converts_within_a_bucket(s3_bucket, tmp_path):
    job, bucket = artifact("llama", alpha=10), open_store(s3_bucket)
    expected = trained(on_residual(job), tmp_path / "trained")
    for name, folder in (("job", job), ("trained", tmp_path / "trained")):
        for key in files_in(folder):
            bucket.put(f"{name}/{key}", (folder / key).read_bytes())
    command = "convert", bucket.url("trained"), "--artifact", bucket.url("job"), "--output", bucket.url("lora")
    assert f"Wrote a LoRA for {tiny_model('llama')}" in run(*command, "--dtype", "Float32", "--engine", "vLLM")
    with pytest.raises(ConflictError, match="Nothing is overwritten"):
        run(*command)
    for info in bucket.at("lora").list():
        open_store(str(tmp_path / "lora")).put(info.key, bucket.read(f"lora/{info.key}"))
    converted = load_adapted(tiny_model("llama"), tmp_path / "lora")
    torch.testing.assert_close(logprobs(converted), logprobs(expected), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --artifact, or"),
        ("--initial b", "give --artifact, or"),
        ("--artifact a --residual b", "not both"),
        ("--artifact a --revision main", "needs --model"),
        ("--artifact a --merged --engine vllm", "not for a merged model"),
        ("--artifact a --engine vllm --expert-format fused", "decides that itself"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(flags, message):
    with pytest.raises(InvalidRequestError, match=message):
        run("convert", "adapter", "--output", "out", *flags.split())


def test_a_tenant_continues_with_the_job_and_is_refused_without_it(server, finished_job, tmp_path):
    (job, key), model, data = finished_job, tiny_model("llama"), batch(0)
    client, output = Client(server.url, key), Path(job.info().output)
    expected = scores(trained(on_residual(output), tmp_path / "trained"), data)
    own = shutil.copytree(tmp_path / "trained", output.parents[1] / "trained-elsewhere")
    with pytest.raises(ArtifactError, match=f"give job= as well.*pissa convert {own} --artifact"):
        client.create_adapter(model, peft=own)
    flags = "--job", job.id, "--peft", own, "--server", server.url
    created = client.adapter(run("adapters", "create", model, *flags, PISSA_API_KEY=key).strip())
    loaded = client.create_adapter(model, job=job)
    assert loaded.load(job=job, peft=own).result().init == created.info().init == "pissa"
    shutil.rmtree(own)
    for adapter in (created, loaded):
        torch.testing.assert_close(joined(adapter.forward(data).result()), expected, rtol=0, atol=1e-4)
        assert adapter.train_step(data, learning_rate=0.01).result().step == 1
        adapter.delete()

    with pytest.raises(ForbiddenError):
        client.create_adapter(model, job=job, peft=server.data_dir / "store/tenants/another/trained")
    with pytest.raises(NotFoundError):
        Client(server.url, server.new_key().key).create_adapter(model, job=job, peft=own)
    with pytest.raises(InvalidRequestError, match="not with a peft adapter"):
        client.create_adapter(model, job=job, peft=own, optimizer=True)
