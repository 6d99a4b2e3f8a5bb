"""An init job for experts that share their outer factors: one exact SVD of each stack, on every layout."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from pissa_serve.actors.adapters.spec import FromCheckpoint
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.pissa.decompose import Decomposer
from pissa_serve.actors.pissa.distributed import run_distributed
from pissa_serve.clients.errors import ModelError
from tests.actors.pissa.jobs import assert_reproduces, init, load_model, plan_for, tensors_in
from tests.actors.training.pool import assert_near, batch, read_state, run_pool, spec
from tests.actors.training.starts import assert_is_the_exact_start, decomposed
from tests.ranks import run_ranks
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.layouts
SETTINGS = {"alpha": 8, "expert_rank": 3, "expert_sharing": "outer"}


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", {"ep": 2, "etp": 2}), ("granitemoe", {"ep": 2, "ranks": 4}), ("qwen3_moe", {})],
    ids=str,
)
def test_the_adapter_holds_the_top_components_of_each_stack(family, layout, tmp_path):
    source = tiny_model(family)
    manifest, state = init(source, tmp_path, **SETTINGS, **layout), read_state(tmp_path / "checkpoint")
    assert manifest.verification.mean_error <= 1e-4
    assert_reproduces(source, tmp_path)
    assert_is_the_exact_start(load_model(source), state, "pissa", 2.0)

    stacks = {name: weight.detach() for name, weight, _, _ in decomposed(load_model(source), state)}
    for matrix in (matrix for matrix in manifest.matrices if matrix.expert is not None):
        side = "down_proj.lora_B" if matrix.name.endswith("down_proj") else "gate_up_proj.lora_A"
        values = torch.linalg.svdvals(stacks[f"{matrix.name.rsplit('.', 2)[0]}.{side}"])
        assert matrix.singular_values == pytest.approx(values[:3].tolist(), rel=1e-5)
        assert matrix.energy == pytest.approx(float(values[:3].square().sum() / values.square().sum()), rel=1e-5)


def from_the_job_and_fresh(pool, checkpoint):
    adapter = spec("pissa", **SETTINGS)
    pool.create("job", adapter, FromCheckpoint(checkpoint))
    pool.create("fresh", adapter)
    assert pool.forward("job", batch(0)) == pool.forward(None, batch(0))
    return pool.state("job"), pool.state("fresh")


def count_what_is_read(plan):
    """The experts' weights that this rank reads until it has decomposed."""
    read, elements, run = TensorReader.read, [], Decomposer.run

    def counted(reader, name, region=()):
        tensor = read(reader, name, region)
        elements.append(tensor.numel() * (".experts." in name))
        return tensor

    def decompose(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TensorReader, "read", counted)
            return run(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decomposer, "run", decompose)
        run_distributed(plan)
    return sum(elements)


def test_each_rank_reads_its_share_and_a_tenant_starts_from_the_result(tmp_path):
    source = tiny_model("qwen3_moe")
    plan = plan_for(source, tmp_path / "job", **SETTINGS, ep=2, verify=False)
    weights = sum(tensor.numel() for name, tensor in tensors_in(source).items() if ".experts." in name)
    assert run_ranks(2, count_what_is_read, plan) == [weights // 2] * 2
    checkpoint = str(tmp_path / "job/checkpoint")
    assert_near(*run_pool(source, tmp_path, from_the_job_and_fresh, checkpoint, layout={"tp": 2}), 1e-3)


def test_an_expert_with_a_nan_is_named_by_all_ranks(tmp_path):
    source = tmp_path / "model"
    source.mkdir()
    (source / "config.json").write_bytes((tiny_model("qwen3_moe") / "config.json").read_bytes())
    weights, name = load_file(tiny_model("qwen3_moe") / "model.safetensors"), "layers.1.mlp.experts.6.down_proj"
    weights[f"model.{name}.weight"][3, 5] = torch.nan
    save_file(weights, source / "model.safetensors")
    with pytest.raises(ModelError, match=name):
        init(source, tmp_path / "job", **SETTINGS, ep=2, verify=False)
