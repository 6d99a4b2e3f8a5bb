"""Refusals, estimates and the sharing out of matrices."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from pissa_serve.actors.models.layouts import Place
from pissa_serve.actors.pissa import tasks
from pissa_serve.clients.errors import InvalidRequestError, LayoutError, ModelError
from tests.actors.pissa.jobs import plan_for, tensors_in
from tests.tiny_models import tiny_model


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"rank": 33, "targets": ["k_proj"]}, InvalidRequestError, "too large for model.layers.0.self_attn.k_proj"),
        ({"rank": 65}, InvalidRequestError, "Rank 65 is too large"),
        ({"targets": ["lm_head"]}, InvalidRequestError, "output head"),
        ({"targets": ["qkv"]}, InvalidRequestError, "no projection named 'qkv'"),
        ({"expert_format": "fused"}, InvalidRequestError, "no expert is targeted"),
        ({"tp": 3}, LayoutError, "nearest valid layouts: TP=4"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        plan_for(tiny_model("llama"), None, **settings)


def test_integer_weights_are_refused(tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(tensors_in(folder) | {name: torch.ones(96, 64, dtype=torch.int8)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=f"{name} is stored as I8"):
        plan_for(folder, None)


def test_remote_code_is_never_run(tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    with pytest.raises(ModelError, match="custom"):
        plan_for(folder, None)
    assert not (tmp_path / "ran").exists()


def test_planning_and_directing_need_no_torch(tmp_path):
    script = """
import sys
from pissa_serve.actors.pissa.destination import existing_artifact
from pissa_serve.actors.pissa.plan import plan_job
from pissa_serve.clients.schemas.init import InitRequest
plan = plan_job(InitRequest(model=sys.argv[1], output=sys.argv[2], rank=2), 4)
assert existing_artifact(plan) is None and plan.estimate().layout.ranks == 4
assert not {"torch", "ray", "boto3", "transformers"} & sys.modules.keys()
import pissa_serve.actors.launch.init_job
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tiny_model("qwen3_moe"), tmp_path / "output"], check=True)
    assert not list(tmp_path.iterdir())


def test_the_estimate_counts_matrices_and_ignores_depth():
    shallow, deep = (
        plan_for(tiny_model("mixtral", num_hidden_layers=n), None, expert_rank=2).estimate() for n in (1, 4)
    )
    groups = {(group.target, group.rank): group.count for group in deep.matrices}
    assert groups == {(f"{n}_proj", 4): 4 for n in "qkvo"} | {(f"{n}_proj", 2): 32 for n in ("gate", "up", "down")}
    assert shallow.solve_bytes_per_rank == deep.solve_bytes_per_rank
    assert shallow.verify_bytes_per_rank == deep.verify_bytes_per_rank > 0


DEGREES = st.sampled_from([1, 2, 4])


@given(tp=DEGREES, pp=st.sampled_from([1, 2]), ep=DEGREES, etp=DEGREES, copies=st.integers(1, 3))
def test_every_matrix_goes_once_to_ranks_that_hold_it(tp, pp, ep, etp, copies):
    ranks = max(tp, ep * etp) * pp * copies
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "BATCH_BYTES", 200_000)
        plan = plan_for(tiny_model("qwen2_moe"), None, tp=tp, pp=pp, ep=ep, etp=etp, ranks=ranks)
    assert Counter(p for task in plan.tasks for p in task.projections) == Counter(plan.projections)
    assert {rank for task in plan.tasks for rank in task.team} == set(range(ranks))
    for task in plan.tasks:
        places = [Place.of(plan.layout, rank) for rank in task.team]
        assert all(batch.peak_bytes <= 200_000 or len(batch.projections) == 1 for batch in task.batches)
        for p in task.projections:
            assert all(p.layer in place.layers(2) and p.expert in (None, *place.experts(8)) for place in places)
            members = [place.tp if p.expert is None else place.etp for place in places]
            assert members == list(range(tp if p.expert is None else etp))
