"""The `engine` setting through each way in. The layouts themselves are tested in tests/actors/formats."""

import pytest
import torch
from typer.testing import CliRunner

from pissa_serve.clients import Client
from pissa_serve.clients.cli import build_app
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from tests.actors.formats.test_engine_exports import read, read_gguf, unstacked
from tests.actors.training.pool import batch
from tests.engines.adapters import command_in
from tests.tiny_models import tiny_model


def test_a_trained_adapter_is_exported_for_each_engine_or_refused(server, tmp_path):
    key, model = server.new_key().key, tiny_model("llama")
    with Client(server.url, key) as client:
        adapter = client.create_adapter(model, rank=2, init="pissa", targets=["v_proj"], layers=[1])
        adapter.train_step(batch(0), learning_rate=0.01)
        (trained,) = unstacked(read(adapter.export(tmp_path / "peft"))[1]).values()
        assert trained.abs().max() > 1e-3

        changes = unstacked(read(adapter.export(tmp_path / "sglang", engine="sglang"))[1])
        assert len(changes) == 3 and command_in(tmp_path / "sglang", "sglang")
        torch.testing.assert_close(changes["model.layers.1.self_attn.v_proj"], trained)

        words = ["adapters", "export", adapter.id, str(tmp_path / "gguf"), "--engine", "LLaMA.cpp"]
        result = CliRunner().invoke(build_app(), words, env={"PISSA_SERVER": server.url, "PISSA_API_KEY": key})
        assert result.exit_code == 0, result.output
        torch.testing.assert_close(read_gguf(tmp_path / "gguf")[1], {"blk.1.attn_v.weight": trained})

        headed = client.create_adapter(model, rank=2, train_head=True)
        with pytest.raises(InvalidRequestError, match="tied to the embeddings"):
            headed.export(tmp_path / "refused", engine="llama.cpp")
        assert headed.train_step(batch(0), learning_rate=0.01).result().step == 1
        assert not (tmp_path / "refused").exists() and not client.list_checkpoints(headed)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"format": "merged"}, "does not apply to the format merged"),
        ({"format": "peft", "expert_format": "fused"}, "does not apply to the engine vllm"),
    ],
)
def test_an_engine_is_refused_where_it_would_be_ignored(fields, reason):
    with pytest.raises(ValueError, match=reason):
        SaveRequest(engine="vllm", **fields)


def test_the_default_engine_is_not_sent_to_a_server_that_may_not_know_the_field():
    assert SaveRequest(format="peft", engine="peft").model_dump_json(exclude_unset=True) == '{"format":"peft"}'
