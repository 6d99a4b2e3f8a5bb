"""Reading a configuration without transformers, and choosing a layout."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.models.families import FAMILIES, WITH_TOWERS, describe, read_architecture, read_decoder
from pissa_serve.actors.models.geometry import local_sites
from pissa_serve.actors.models.layouts import Place, resolve_layout, stage_layers
from pissa_serve.actors.models.rope import Rope
from pissa_serve.actors.models.transformers.discovery import discover_projections
from pissa_serve.clients.errors import InvalidRequestError, LayoutError, ModelError
from pissa_serve.clients.schemas.layout import LayoutOptions
from pissa_serve.clients.schemas.lora import LoraSettings
from tests.actors.models.checkpoints import Checkpoint
from tests.tiny_models import tiny_model, tiny_model_with_tower

SIZES = {
    "vocab_size": 100,
    "hidden_size": 512,
    "intermediate_size": 64,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}


@pytest.fixture(scope="module")
def moe():
    return Checkpoint(tiny_model("qwen2_moe")).architecture


def comparable(decoder):
    """Rotary embeddings are equal if they rotate alike."""

    def turned(rotary):
        return rotary and Rope(rotary, "cpu").at(torch.tensor([1000]), torch.float32).cos.tolist()

    layers = [
        (vars(layer.mixer) | {"rotary": turned(layer.mixer.rotary)}, layer.feed_forward) for layer in decoder.layers
    ]
    return replace(decoder, layers=()), layers


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "extra",
    [{}, {"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 2.0}, "use_sliding_window": True}],
    ids=["bare", "older keys"],
)
def test_what_a_file_leaves_out_is_read_as_transformers_reads_it(family, extra):
    """transformers writes every value out, and the comparisons with its models are made on such files."""
    count = {"n_routed_experts": 64} if family in ("deepseek_v3", "glm4_moe") else {}
    fields = SIZES | extra | count | ({"num_experts": 4} if family.startswith("qwen") else {})
    if family == "phi3":
        fields.pop("rope_scaling", None)
    theirs = AutoConfig.for_model(family, **copy.deepcopy(fields)).to_dict()
    assert comparable(read_decoder(fields | {"model_type": family})) == comparable(read_decoder(theirs))


@pytest.mark.parametrize("family", [*FAMILIES, *WITH_TOWERS])
def test_projections_have_the_names_and_places_that_transformers_gives_them(family):
    """Released artifacts of most families were made from transformers' names."""
    checkpoint = Checkpoint(tiny_model_with_tower(family) if family in WITH_TOWERS else tiny_model(family))
    ours = checkpoint.architecture.projections
    assert set(ours[:-1]) == set(discover_projections(checkpoint.config, checkpoint.shapes))
    assert [p.name for p in describe(checkpoint.config).projections] == [p.name for p in ours]


@pytest.mark.parametrize(
    ("config", "dropped", "reason"),
    [
        ({}, "model.layers.1.mlp.experts.7.up_proj.weight", "lacks the tensor model.layers.1.mlp.experts.7.up_proj"),
        ({}, "model.layers.0.mlp.gate.weight", "lacks the router of model.layers.0"),
        ({"moe_intermediate_size": 16}, None, r"has the shape \[32, 64\], but config.json implies \[16, 64\]"),
        ({"num_hidden_layers": 3, "layer_types": None}, None, "lacks the tensor model.layers.2"),
        ({"hidden_size": "wide"}, None, "bad hidden_size"),
        ({"layer_types": ["full_attention"]}, None, "layer_types"),
        ({"num_experts_per_tok": 9}, None, "9 of 8 experts"),
        ({"rope_parameters": {"rope_type": "llama3"}}, None, "low_freq_factor"),
    ],
    ids=str,
)
def test_a_checkpoint_that_contradicts_its_configuration_is_refused(config, dropped, reason):
    checkpoint = Checkpoint(tiny_model("qwen2_moe"))
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if name != dropped}
    with pytest.raises(ModelError, match=reason):
        read_architecture(checkpoint.config | config, shapes)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("phi3", {"rope_scaling": {"type": "yarn"}}),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
    ids=str,
)
def test_what_megatron_would_compute_differently_is_left_to_transformers(family, config):
    checkpoint = Checkpoint(tiny_model(family))
    assert read_architecture(checkpoint.config | config, checkpoint.shapes) is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tp": 3}, "TP=3 does not divide the model's 8 attention heads.*: TP=4 PP=1 EP=1 ETP=4;"),
        ({"ep": 5}, "EP=5 does not divide the model's 8 experts.*EP=4 ETP=1; TP=1 PP=1 EP=8"),
        ({"pp": 3}, "2 layers.*TP=1 PP=2"),
        ({"tp": 2, "ep": 4, "etp": 1, "ranks": 6}, "multiple of 4 ranks, not 6.*4 or 8"),
    ],
    ids=str,
)
def test_an_impossible_layout_names_the_nearest_valid_ones(moe, options, reason):
    with pytest.raises(LayoutError, match=reason):
        resolve_layout(LayoutOptions(**options), moe, 8)


def test_ranks_share_a_key_value_head_whole_or_not_at_all():
    config = SIZES | {"model_type": "llama", "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 8}
    architecture = describe(config | {"intermediate_size": 48})
    assert resolve_layout(LayoutOptions(tp=12), architecture, 1).ranks == 12
    with pytest.raises(LayoutError, match=r"TP=6 is neither a divisor nor a multiple of the model's 4 .*: TP=8 PP=1"):
        resolve_layout(LayoutOptions(tp=6), architecture, 1)


@given(stages=st.integers(1, 20), more=st.integers(0, 100))
def test_stages_take_every_layer_once_and_differ_by_at_most_one(stages, more):
    taken = [stage_layers(stages + more, stages, stage) for stage in range(stages)]
    assert [layer for layers in taken for layer in layers] == list(range(stages + more))
    assert len(taken[0]) - 1 <= min(map(len, taken)) == len(taken[-1])


def test_kimi_k2_is_a_deepseek_v3():
    checkpoint = Checkpoint(tiny_model("deepseek_v3"))
    renamed = read_architecture(checkpoint.config | {"model_type": "kimi_k2"}, checkpoint.shapes)
    assert renamed.projections == checkpoint.architecture.projections


def test_a_dense_model_has_no_expert_layout():
    with pytest.raises(LayoutError, match=r"no experts.*TP=2 PP=1"):
        resolve_layout(LayoutOptions(tp=2, ep=2), Checkpoint(tiny_model("llama")).architecture, 8)


@given(
    tp=st.sampled_from([1, 2, 4]),
    pp=st.sampled_from([1, 2]),
    ep=st.sampled_from([1, 2, 8]),
    etp=st.sampled_from([1, 2, 4]),
    available=st.integers(1, 20),
)
def test_the_first_replica_holds_every_weight_once(moe, tp, pp, ep, etp, available):
    layout = resolve_layout(LayoutOptions(tp=tp, pp=pp, ep=ep, etp=etp), moe, available)
    unit = math.lcm(tp, ep * etp) * pp
    assert available - unit < layout.ranks <= max(available, unit)
    held = dict.fromkeys(moe.projections, 0)
    for place in (Place.of(layout, rank) for rank in range(layout.ranks)):
        for site in local_sites(moe, place).values():
            for shard in site.shards if (place.expert_dp if site.is_expert else place.dp) == 0 else ():
                for projection in shard.projections:
                    held[projection] += len(shard.outputs) * len(shard.inputs)
    assert held == {p: p.out_features * p.in_features for p in moe.projections}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"targets": ("qkv",)}, "no projection named 'qkv'. It has: q_proj"),
        ({"layers": (2,)}, "layers are 0 to 1"),
        ({"targets": ("q_proj",), "expert_rank": 2}, "no expert is targeted"),
        ({"expert_rank": 33}, "Rank 33 is too large for model.layers.0.mlp.experts.0.gate_proj, which is 32×64"),
    ],
    ids=str,
)
def test_a_selection_that_cannot_be_honoured_is_refused(moe, settings, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        select_projections(moe.projections, LoraSettings(rank=4, **settings))
