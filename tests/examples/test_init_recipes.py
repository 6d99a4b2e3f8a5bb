"""The recipes in `examples/init/`, unchanged, on shrunken random models of their families."""

import json
from pathlib import Path

import pytest
import torch

from pissa_serve.actors.pissa.plan import plan_job
from pissa_serve.clients.cli.recipe import build_request
from pissa_serve.clients.schemas.layout import Layout
from tests.actors.pissa.jobs import load_adapted, load_model, logprobs, run_plan, tensors_in
from tests.pissa_server import pissa
from tests.tiny_models import tiny_model

RECIPES = Path(__file__).parents[2] / "examples/init"
WIDE_ENOUGH = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05}
CASES = {
    "qwen3-0.6b.toml": ("qwen3", {"tie_word_embeddings": True}, 32, 2 * 7, Layout(ranks=2)),
    "qwen3-30b-a3b.toml": (
        "qwen3_moe",
        {"num_experts": 16, "moe_intermediate_size": 80},
        64,
        2 * (4 + 3 * 16),
        Layout(tp=4, ep=8, etp=1, ranks=8),
    ),
}


@pytest.mark.parametrize("name", sorted(path.name for path in RECIPES.glob("*.toml")))
def test_a_recipe_preserves_its_model(tmp_path, name):
    family, config, rank, matrices, layout = CASES[name]
    source = tiny_model(family, "bfloat16", **WIDE_ENOUGH, **config)

    dry_run = pissa("init", source, "--config", RECIPES / name, "--output", tmp_path, "--dry-run", "--json")
    assert dry_run.returncode == 0, dry_run.stderr
    assert sum(group["count"] for group in json.loads(dry_run.stdout)["matrices"]) == matrices

    manifest = run_plan(plan_job(build_request(RECIPES / name, {"model": str(source), "output": str(tmp_path)}), 2))
    assert (manifest.layout, manifest.verification.verifier) == (layout, "megatron")
    assert [len(matrix.singular_values) for matrix in manifest.matrices] == [rank] * matrices
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "residual").values()} == {torch.bfloat16}
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "adapter").values()} == {torch.float32}

    # Run in fp32, only the residual's rounding is left, which must matter less than running the source in bf16 does.
    expected = logprobs(load_model(source))
    error = (logprobs(load_adapted(tmp_path / "residual", tmp_path / "adapter")) - expected).abs().mean()
    noise = (logprobs(load_model(source, torch.bfloat16)) - expected).abs().mean()
    assert error < noise < (logprobs(load_model(tmp_path / "residual")) - expected).abs().mean() / 10
