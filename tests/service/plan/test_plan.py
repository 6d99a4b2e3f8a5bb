"""`pissa plan`, on the configurations of released models."""

import json
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import typer
from typer.testing import CliRunner

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError, ModelError
from pissa_serve.service.commands.plan.command import plan
from pissa_serve.service.commands.serve import serve
from tests.service.plan.configs import LLAMA_8B, QWEN_30B, config_only, weight_bytes

GIB = 2**30


def invoke(command, *arguments):
    (app := typer.Typer()).command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def planned(model, gpus, gib, *more):
    return json.loads(invoke(plan, model, "--gpus", gpus, "--gpu-gib", gib, *more, "--json"))


def pool_of(command):
    """What the suggested command would start."""
    with mock.patch("pissa_serve.service.hosting.server.run_server") as run_server:
        invoke(serve, *shlex.split(command)[2:])
    [pool] = run_server.call_args.args[0].pools
    return pool


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("llama 8b"), LLAMA_8B)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("qwen"), QWEN_30B)


def test_shared_experts_are_counted_once_a_rank(qwen):
    """By hand, for one rank: 48 layers, each with attention and 128 experts of 2048×768."""
    attention = 2 * (2048 + 4096) + 2 * (2048 + 512)
    for sharing, experts in (("none", 128 * 3 * (2048 + 768)), ("Outer", 128 * 3 * 768 + 2 * 2048)):
        [rank] = planned(qwen, 1, 1000, "--rank", 32, "--expert-sharing", sharing)["best"]["memory"]
        assert rank["adapters"] == 48 * (attention + experts) * 32 * 8 * 4


def test_llama_8b_on_cards_of_three_sizes(llama):
    large, small, too_small = (planned(llama, 1, gib, "--rank", 16) for gib in (80, 24, 16))
    assert [each["fits"] for each in (large, small, too_small)] == [True, True, False]
    [rank] = large["best"]["memory"]
    assert rank["base"] == pytest.approx(weight_bytes(llama), rel=1e-4)
    assert rank["adapters"] == 41_943_040 * 32  # PEFT's count for this model, and eight fp32 values for each
    assert rank["cache"] == large["best"]["budgets"]["cache_tokens"] * 128 * 1024
    assert large["best"]["tenants_on_device"] == large["best"]["budgets"]["device_bytes"] // rank["adapters"] > 10
    assert large["command"] == f"pissa serve --model '{llama}'"
    assert pool_of(small["command"]).recompute
    assert (too_small["layouts"], too_small["command"], too_small["gpus_needed"]) == ([], None, 2)


def test_every_layout_that_is_offered_fits_and_holds_the_model(qwen):
    answer, weights = planned(qwen, 8, 40, "--rank", 16, "--tenants", 2), weight_bytes(qwen)
    assert answer["fits"] and len(answer["layouts"]) > 5 and answer["best"] == answer["layouts"][0]
    for option in answer["layouts"]:
        assert option["tenants_on_device"] >= 2 and max(rank["total"] for rank in option["memory"]) < 40 * GIB
        assert (
            sum(rank["base"] * (rank["ranks"][1] - rank["ranks"][0] + 1) for rank in option["memory"]) > 0.999 * weights
        )
    pool = pool_of(answer["command"])
    assert {"etp": pool.etp or pool.tp, **pool.model_dump(include={"tp", "pp", "ep", "ranks"})} == answer["best"][
        "layout"
    ]


def test_the_command_sets_a_budget_where_the_pools_own_is_too_small(llama):
    usual = planned(llama, 1, 80)["best"]["tenants_on_device"]
    answer = planned(llama, 1, 80, "--tenants", usual + 5)
    assert answer["best"]["tenants_on_device"] == usual + 5
    assert pool_of(answer["command"]).device_bytes == (usual + 5) * 41_943_040 * 32
    assert not planned(llama, 1, 80, "--tenants", 60)["fits"]
    assert pool_of(planned(llama, 8, 80, "--sequence-tokens", 40_000)["command"]).max_sequence_tokens == 40_000


def test_expert_adapters_decide_whether_qwen_fits_one_card(qwen):
    assert not planned(qwen, 1, 80, "--rank", 16)["fits"]
    assert planned(qwen, 1, 80, "--rank", 16, "--expert-rank", 2)["fits"]
    assert planned(qwen, 1, 80, "--rank", 16, "--exclude-targets", "experts")["fits"]
    assert planned(qwen, 1, 80, "--rank", 600, "--expert-rank", 1)["left_out"] == ["k_proj", "v_proj"]


def test_without_gpus_it_plans_for_this_machine(qwen, llama):
    with (
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(total=23 * GIB)),
        mock.patch("pissa_serve.service.base.memory.hardware.local_gpus", return_value=0),
    ):
        assert "Does not fit in 23.0 GiB of host memory" in invoke(plan, qwen)
        shown = invoke(plan, llama, "--sequence-tokens", 256)
        with pytest.raises(InvalidRequestError, match="--gpu-gib"):
            invoke(plan, llama, "--gpus", 2)
    assert "Fits in" in shown and pool_of(shown.rpartition("Run: ")[2]).micro_batch_tokens == 256


def test_a_quantized_model_in_s3_counts_as_it_is_held(tmp_path, llama, s3_bucket):
    config_only(tmp_path, LLAMA_8B, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    open_store(s3_bucket).write("config.json", [(tmp_path / "config.json").read_bytes()])
    answer = planned(s3_bucket, 1, 80)
    assert answer["quantization"] == "FP8" and answer["best"] == planned(llama, 1, 80)["best"]


def test_another_model_is_whole_on_each_rank(tmp_path):
    answer = planned(config_only(tmp_path, {"model_type": "gpt2", "n_layer": 4}), 4, 24)
    [option] = answer["layouts"]
    assert (answer["runtime"], answer["sequence_tokens"]) == ("transformers", 1024)
    assert option["layout"] == {"tp": 1, "pp": 1, "ep": 1, "etp": 1, "ranks": 4}
    assert option["memory"][0]["base"] == weight_bytes(tmp_path)


def test_bad_questions_are_refused(tmp_path, llama):
    for arguments, error, message in (
        ((tmp_path,), ModelError, "config.json"),
        ((config_only(tmp_path / "gptq", LLAMA_8B, quantization_config={"quant_method": "gptq"}),), ModelError, "gptq"),
        ((llama, "--rank", 5000), InvalidRequestError, "Rank 5000 is too large"),
        ((llama, "--tenants", 0), InvalidRequestError, "tenants"),
        ((llama, "--sequence-tokens", 200_000), InvalidRequestError, "131,072 positions"),
        ((llama, "--revision", "main"), InvalidRequestError, "not a Hub model"),
    ):
        with pytest.raises(error, match=message):
            planned(arguments[0], 1, 80, *arguments[1:])


def test_it_needs_neither_ray_nor_torch(llama):
    code = (
        "import sys, typer; sys.modules.update(ray=None, torch=None)\n"
        "from pissa_serve.service.commands.plan import command\n"
        "command.require_server_extra = str; typer.run(command.plan)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, llama, "--gpus=1", "--gpu-gib=80"], capture_output=True, text=True
    )
    assert "Run: pissa serve" in done.stdout, done.stderr
