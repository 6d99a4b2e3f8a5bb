"""Models without a Megatron family: transformers finds their matrices and verifies, and stock PEFT loads the result."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from pissa_serve.clients.errors import LayoutError, ModelError
from tests.actors.pissa.jobs import assert_reproduces, init, plan_for, tensors_in
from tests.tiny_models import SHAPE, tiny_model

ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 16}
QWEN3_5 = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"} | ATTENTION | MLP
MODELS = {
    "qwen3_5_text": (DELTA_NET, QWEN3_5),
    "qwen3_5_moe_text": (DELTA_NET | SHARED, QWEN3_5),
    "qwen3_next": (DELTA_NET | SHARED, {"in_proj_qkvz", "in_proj_ba", "out_proj"} | ATTENTION | MLP),
    "gpt2": ({}, {"c_attn", "c_proj", "c_fc"}),
    "gpt_oss": ({"num_local_experts": 4, "num_experts_per_tok": 2}, {"gate_up_proj", "down_proj"} | ATTENTION),
    "gpt_neox": ({}, {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
    "phi3": ({}, {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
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
    ("family", "text", "vision"),
    [
        ("qwen3_5", DELTA_NET, {"depth": 2, "num_heads": 2, "out_hidden_size": 64}),
        ("gemma3", {"head_dim": 8}, {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}),
    ],
    ids=["qwen3_5", "gemma3"],
)
def test_towers_and_extra_heads_stay_untouched(family, text, vision, tmp_path):
    source = tmp_path / "source"
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=SHAPE | text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(source)
    before = {name: t.clone() for name, t in tensors_in(source).items()}
    before["mtp.layers.0.self_attn.q_proj.weight"] = torch.randn(64, 64)
    (source / "model.safetensors").unlink()
    save_file(before, source / "model.safetensors", {"format": "pt"})
    manifest = init(source, tmp_path / "out")
    after = tensors_in(tmp_path / "out" / "residual")
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(changed) == len(manifest.matrices)
    assert all("language_model" in name for name in changed)
    assert_reproduces(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "needs its own code"),
        ({"model_type": "novel"}, "unknown to transformers"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 32}, "config.json implies"),
    ],
    ids=str,
)
def test_a_model_that_cannot_be_built_is_refused(change, reason, tmp_path):
    source = shutil.copytree(tiny_model("phi3"), tmp_path / "source")
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | change))
    with pytest.raises(ModelError, match=reason):
        plan_for(source, tmp_path / "out")


def test_such_a_model_is_not_split(tmp_path):
    with pytest.raises(LayoutError, match="dealt to the ranks whole"):
        plan_for(tiny_model("phi3"), tmp_path, tp=2)
