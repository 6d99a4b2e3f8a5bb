"""Every layout gives the factors of an fp64 SVD, and Megatron on that layout confirms the result."""

import functools

import pytest
import torch

from pissa_serve.actors.pissa import tasks
from tests.actors.pissa.jobs import assert_reproduces, init, tensors_in
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.layouts


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    @functools.cache
    def run(source):
        output = tmp_path_factory.mktemp("one-rank")
        return init(source, output, verify=False), tensors_in(output / "adapter")

    return run


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    [
        ("qwen3", {}, {"tp": 2, "pp": 2}),
        ("qwen3_moe", {}, {"ep": 2, "ranks": 4}),
        ("qwen2_moe", {}, {"tp": 2, "ep": 2, "etp": 2}),
        ("granitemoe", {}, {"tp": 1, "etp": 2}),
        ("mixtral", {"fused": True}, {"tp": 2, "pp": 2, "etp": 1}),
        ("qwen3_moe", {}, {"tp": 4, "ep": 8, "etp": 1}),
    ],
    ids=str,
)
def test_a_layout_gives_the_factors_of_one_rank(tmp_path, monkeypatch, on_one_rank, family, model, layout):
    source = tiny_model(family, **model)
    reference, factors = on_one_rank(source)
    monkeypatch.setattr(tasks, "BATCH_BYTES", 200_000)
    manifest = init(source, tmp_path, **layout)
    assert manifest.verification.verifier == "megatron" and manifest.verification.mean_error <= 1e-4
    assert manifest.source == reference.source
    torch.testing.assert_close(tensors_in(tmp_path / "adapter"), factors, atol=1e-4, rtol=0)
    assert_reproduces(source, tmp_path)


def test_each_experts_factors_are_those_of_its_own_svd(on_one_rank):
    _, factors = on_one_rank(tiny_model("qwen3_moe"))
    weights = {name: w for name, w in tensors_in(tiny_model("qwen3_moe")).items() if name.endswith("_proj.weight")}
    assert len(factors) == 2 * len(weights) == 2 * 2 * (4 + 3 * 8)
    for name, weight in weights.items():
        a, b = (factors[f"base_model.model.{name.removesuffix('weight')}lora_{factor}.weight"] for factor in "AB")
        u, s, vt = torch.linalg.svd(weight.double())
        torch.testing.assert_close((b @ a).double(), u[:, :4] * s[:4] @ vt[:4], atol=1e-4, rtol=0)
