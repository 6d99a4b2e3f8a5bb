"""Exclusions and narrow defaults, as they end up in what is stored."""

import json
import re

import pytest

from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.formats.targets import explicit_targets, narrow_targets
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.lora import LoraSettings
from tests.actors.pissa.jobs import assert_reproduces, plan_for, run_plan, tensors_in
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def projections():
    """More experts than there may be targets, beside a shared one with the same projections. Keys are 8×64."""
    model = tiny_model("qwen2_moe", fused=True, num_experts=300, moe_intermediate_size=16, num_key_value_heads=1)
    return plan_for(model, None).architecture.projections


@pytest.mark.parametrize(
    ("settings", "excluded", "gone"),
    [
        ({}, ["k_proj", "lm_head"], r"k_proj"),
        ({}, ["experts"], r"\.experts\."),
        ({}, ["shared_expert"], r"shared_expert"),
        ({}, ["experts.*.up_proj", "self_attn"], r"experts\.\d+\.up_proj|self_attn"),
        ({}, ["layers.1.self_attn.q_proj"], r"1\.self_attn\.q_proj"),
        ({"layers": [1]}, ["layers.0", "o_proj"], r"layers\.0|o_proj"),
        ({"targets": ["up_proj"]}, ["shared_expert"], r"^(?!.*experts\.\d+\.up_proj)"),
        ({"rank": 9}, [], r"[kv]_proj"),
        ({"rank": 9}, ["k_proj", "q_proj"], r"[qkv]_proj"),
    ],
)
def test_the_targets_select_exactly_what_remains(projections, settings, excluded, gone):
    settings = {"rank": 4} | settings
    targets = explicit_targets(projections, LoraSettings(**settings), excluded)
    selected = select_projections(projections, LoraSettings(**settings | {"targets": targets}))
    assert [p.name for p in selected] == [p.name for p in projections[:-1] if not re.search(gone, p.name)]


@pytest.mark.parametrize(
    ("settings", "excluded", "message"),
    [
        ({}, ["k_prj"], "no projection or module named 'k_prj'"),
        ({}, ["layers"], "Every projection is excluded"),
        ({"targets": ["q_proj", "k_proj"]}, ["k_proj"], "'k_proj' is both a target and excluded"),
        ({"expert_rank": 2}, ["experts"], "no expert is targeted"),
        ({}, ["experts.7"], "at most 256"),
        ({"rank": 9, "targets": ["q_proj", "k_proj"]}, [], "Rank 9 is too large for model.layers.0.self_attn.k_proj"),
        ({"rank": 17}, [], "Rank 17 is too large"),  # for the experts, which are most of the model
        ({"expert_rank": 17}, [], "Rank 17 is too large"),
    ],
)
def test_what_cannot_be_honoured_is_refused(projections, settings, excluded, message):
    with pytest.raises(InvalidRequestError, match=message):
        explicit_targets(projections, LoraSettings(**{"rank": 4} | settings), excluded)


def test_narrow_projections_are_named_apart_from_their_namesakes(projections):
    assert narrow_targets(projections, LoraSettings(rank=8)) == ()
    shared = tuple(f"shared_expert.{part}_proj" for part in ("gate", "up", "down"))
    assert narrow_targets(projections, LoraSettings(rank=49, expert_rank=4)) == ("k_proj", "v_proj", *shared)


def test_a_job_leaves_out_narrow_and_excluded_projections_and_stores_plain_targets(tmp_path):
    plan = plan_for(source := tiny_model("llama"), tmp_path, rank=33, exclude_targets=["up_proj"])
    assert plan.estimate().left_out == ("k_proj", "v_proj")
    run_plan(plan)
    kept = ["q_proj", "o_proj", "gate_proj", "down_proj"]
    assert {name.split(".")[-3] for name in tensors_in(tmp_path / "adapter")} == set(kept)
    for file in ("manifest.json", "checkpoint/checkpoint.json"):
        settings = json.loads((tmp_path / file).read_text())["settings"]
        assert settings["targets"] == kept and "exclude_targets" not in settings
    assert_reproduces(source, tmp_path)
