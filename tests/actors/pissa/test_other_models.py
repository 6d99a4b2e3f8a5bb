"""Models without a Megatron family: transformers finds their matrices and verifies, and stock PEFT loads the result."""

import json
import shutil

import pytest

from pissa_serve.clients.errors import LayoutError, ModelError
from tests.actors.pissa.jobs import assert_reproduces, init, plan_for
from tests.tiny_models import tiny_model

ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "gpt2": ({}, {"c_attn", "c_proj", "c_fc"}),
    "gpt_neox": ({}, {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
    "gemma2": ({"head_dim": 8}, ATTENTION | MLP),
    "olmoe": (EXPERTS, ATTENTION | MLP),
    "opt": ({"ffn_dim": 48, "word_embed_proj_dim": 64}, {"q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"}),
    "mamba": ({}, {"in_proj", "x_proj"}),
}


@pytest.mark.parametrize("family", MODELS)
def test_any_causal_model_is_initialized(family, tmp_path):
    config, targets = MODELS[family]
    source = tiny_model(family, **config)
    manifest = init(source, tmp_path, ranks=2)
    assert manifest.verification.verifier == "transformers"
    assert {matrix.name.rpartition(".")[2] for matrix in manifest.matrices} == targets
    assert_reproduces(source, tmp_path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "needs its own code"),
        ({"model_type": "novel"}, "unknown to transformers"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 32}, "config.json implies"),
    ],
    ids=str,
)
def test_a_model_that_cannot_be_built_is_refused(change, reason, tmp_path):
    source = shutil.copytree(tiny_model("gemma2", head_dim=8), tmp_path / "source")
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | change))
    with pytest.raises(ModelError, match=reason):
        plan_for(source, tmp_path / "out")


def test_such_a_model_is_not_split(tmp_path):
    with pytest.raises(LayoutError, match="dealt to the ranks whole"):
        plan_for(tiny_model("gemma2", head_dim=8), tmp_path, tp=2)
