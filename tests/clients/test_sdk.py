"""The SDK against a real server."""

import asyncio
import inspect
from pathlib import Path

import pytest

import pissa_serve.clients
from pissa_serve.clients import AsyncClient, Client, InitJob, errors
from pissa_serve.clients.sdk import download
from tests.tiny_models import tiny_model


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names():
    assert pissa_serve.clients.__all__ == [
        "Adapter",
        "AsyncClient",
        "Client",
        "Columns",
        "Datum",
        "Future",
        "InitJob",
        "Loss",
        "PissaError",
        "Sampler",
    ]
    assert all(hasattr(pissa_serve.clients, name) for name in pissa_serve.clients.__all__)
    calls = {"submit_init", "estimate_init", "init_job", "list_init_jobs", "create_key", "list_keys", "revoke_key"}
    calls |= {"create_adapter", "adapter", "list_adapters", "sampler", "list_pools", "start_pool", "stop_pool", "usage"}
    calls |= {"list_checkpoints", "checkpoint", "download_checkpoint", "delete_checkpoint", "wait", "resume_tenant"}
    calls |= {"model", "upload_adapter", "prune_adapters", "share", "unshare", "list_shares", "list_tenants"}
    calls |= {"set_tenant"}
    training = {"forward", "forward_backward", "optim_step", "train_step", "save", "load", "export", "sampler"}
    assert public(pissa_serve.clients.Adapter) == training | {"info", "history", "delete"}
    assert public(Client) - {"stream_chat"} == public(AsyncClient) == calls | {"close"}
    assert public(InitJob) == {"info", "wait", "logs", "cancel", "delete", "manifest", "download"}
    parameters = inspect.signature(Client(api_key="tml-x").submit_init).parameters
    assert list(parameters) == ["model", "rank", "idempotency_key", "settings"]
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.PissaError)]
    assert all(type(errors.error_from_code(kind.code, "")) is kind for kind in kinds)


def test_a_download_is_the_artifact_and_loses_nothing(finished_job, tmp_path, monkeypatch):
    job, _ = finished_job
    monkeypatch.setattr(download, "PIECE_BYTES", 100_000)
    original = contents(job.info().output)
    assert contents(job.download(tmp_path)) == original
    (tmp_path / "residual/config.json").unlink()
    assert contents(job.download(tmp_path)) == original

    (tmp_path / "residual/config.json").write_text("my edit")
    with pytest.raises(errors.ConflictError, match=r"config\.json"):
        job.download(tmp_path)
    assert (tmp_path / "residual/config.json").read_text() == "my edit"


def test_a_damaged_file_fails_the_download(finished_job, tmp_path):
    job, _ = finished_job
    stored = Path(job.info().output, "adapter/adapter_model.safetensors")
    whole = stored.read_bytes()
    stored.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    try:
        with pytest.raises(errors.ArtifactError, match="adapter_model"):
            job.download(tmp_path)
    finally:
        stored.write_bytes(whole)
    assert not (tmp_path / "manifest.json").exists()
    assert not list(tmp_path.rglob("*adapter_model*"))


def test_the_async_client_gives_the_same_answers(server, finished_job, tmp_path):
    job, key = finished_job

    async def run():
        async with AsyncClient(server.url, key) as client:
            same = await client.submit_init(tiny_model("llama"), rank=4, tp=2, idempotency_key="first")
            with pytest.raises(errors.LayoutError):
                await client.estimate_init(tiny_model("llama"), rank=4, tp=3)
            return await asyncio.gather(same.wait(), same.manifest(), same.logs(), same.download(tmp_path))

    assert asyncio.run(run()) == [job.info(), job.manifest(), job.logs(), tmp_path]
    assert contents(tmp_path) == contents(job.info().output)


@pytest.mark.parametrize("job_id", ["job-none", "", ".", "..", "../keys", "a?b#c", "dry-run"])
def test_an_id_stays_an_id(server, job_id):
    with pytest.raises(errors.NotFoundError):
        server.admin.init_job(job_id).info()
