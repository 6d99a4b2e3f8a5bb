"""Exclusions and narrow defaults, through each way in. The tiny llama's keys and values are 32×64."""

from types import SimpleNamespace

import pytest
from peft import PeftConfig
from typer.testing import CliRunner

from pissa_serve.actors.formats.projection import Projection, Stored
from pissa_serve.clients import Client
from pissa_serve.clients.cli import build_app
from pissa_serve.clients.errors import ConflictError, InvalidRequestError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.service.http.tinker.models import trained_parts
from pissa_serve.service.records.projections import pack_projections, pool_projections
from tests.actors.pissa.jobs import plan_for
from tests.service.tinker.user import User
from tests.service.train.test_command import PAIRS, train, write_pairs
from tests.tiny_models import tiny_model

WIDE = ("q_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
NOTICE = "Left out, being narrower than the rank of 33: k_proj, v_proj."


def pool_with(projections):
    return SimpleNamespace(facts={"projections": pack_projections(projections)})


def test_an_adapter_says_what_it_left_out(server, tmp_path, caplog):
    with Client(server.url, server.new_key().key) as client:
        adapter = client.create_adapter(model := tiny_model("llama"), rank=33, init="pissa")
        assert NOTICE in caplog.text and adapter.info().left_out == ("k_proj", "v_proj")
        adapter.export(tmp_path / "peft")
        assert PeftConfig.from_pretrained(tmp_path / "peft").target_modules == set(WIDE)
        headed = client.create_adapter(model, rank=33, train_head=True, exclude_targets=["mlp"])
        assert headed.info().settings.targets == ("q_proj", "o_proj", "lm_head")
        assert client.estimate_init(model, rank=33, exclude_targets=["mlp"]).left_out == ("k_proj", "v_proj")
        for message, settings in {
            "too large for model.layers.0.self_attn.k_proj": {"rank": 33, "targets": ["q_proj", "k_proj"]},
            "contradicts": {"rank": 2, "train_head": True, "exclude_targets": ["lm_head"]},
            "exclude_targets cannot be set": {"checkpoint": "checkpoint-0123456789abcdef", "exclude_targets": ["mlp"]},
        }.items():
            with pytest.raises(InvalidRequestError, match=message):
                client.create_adapter(model, **settings)


def test_a_tinker_run_leaves_out_what_is_too_narrow(server):
    with User(server) as user:
        assert user.adapter(user.trainer(rank=33)).settings.targets == (*WIDE, "lm_head")


def test_pissa_train_excludes_and_remembers_it(server, tmp_path):
    tenant = {"server": server, "key": server.new_key().key}
    files = ("chat", write_pairs(tmp_path / "data.jsonl", PAIRS[:2]), "-o", tmp_path / "out", "--init", "lora")
    assert train(*files, "--exclude-targets", "mlp,k_proj", **tenant).exit_code == 0
    assert PeftConfig.from_pretrained(tmp_path / "out").target_modules == {"q_proj", "v_proj", "o_proj"}
    with pytest.raises(ConflictError, match="exclude_targets was"):
        train(*files, **tenant)


def test_a_dry_run_lists_what_is_left_out():
    arguments = ["init", str(tiny_model("llama")), "-r", "33", "--dry-run", "--exclude-targets", "up_proj", "o_proj"]
    shown = CliRunner().invoke(build_app(), arguments, catch_exceptions=False).stdout
    assert "k_proj, v_proj (narrower than the rank)" in shown
    assert "gate_proj" in shown and "up_proj" not in shown and "o_proj" not in shown


def test_a_pools_record_gives_back_its_projections():
    def described(projections):
        return {(p.name, p.out_features, p.in_features, p.layer, p.expert) for p in projections}

    model = tiny_model("qwen2_moe", mlp_only_layers=[0])
    every = plan_for(model, None).architecture.projections
    assert described(pool_projections(pool_with(every))) == described(every)
    of_an_earlier_release = SimpleNamespace(facts={}, settings={"model": str(model)})
    assert described(pool_projections(of_an_earlier_release)) == described(every)


@pytest.mark.parametrize(
    ("flag", "paths"),
    [
        ("train_attn", "linear_attn.in_proj_qkv linear_attn.out_proj self_attn.q_a_proj self_attn.kv_b_proj"),
        ("train_attn", "self_attn.qkv_proj attn.c_attn attn.c_proj self_attention.query_key_value mixer.in_proj"),
        ("train_mlp", "mlp.gate_up_proj mlp.c_proj mlp.shared_experts.up_proj feed_forward.w1 fc1 mlp.dense_h_to_4h"),
    ],
)
def test_tinkers_flags_know_every_familys_names(flag, paths):
    for path in paths.split():
        pool = pool_with([Projection(f"model.layers.0.{path}", 8, 8, Stored(path), 0)])
        assert [name for name, on in trained_parts(LoraSettings(rank=1), pool).items() if on] == [flag]
