"""The adapters that every engine is given."""

import json
import shutil
from contextlib import suppress

from pissa_serve.clients.errors import InvalidRequestError
from tests.engines.adapters import RandomAdapter, model_of
from tests.tiny_models import FAMILIES, WITH_TOWERS

# What published configurations have, and the engines rely on.
_PUBLISHED = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "gpt_oss": {"rope_parameters": FAMILIES["gpt_oss"]["rope_parameters"] | {"beta_fast": 32.0, "beta_slow": 1.0}},
}
_DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "attention_bias": False}
_PLAIN_ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
# llama.cpp has these built in. It runs no tower, and knows nothing of how a checkpoint named its layers.
_FOR_LLAMA_CPP = {
    "mistral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "olmo2": {"attention_bias": False},
    "smollm3": {"no_rope_layer_interval": 4},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": _PLAIN_ROTARY},
    "gemma3_text": {
        "query_pre_attn_scalar": 16,
        "num_hidden_layers": 6,
        "layer_types": [*["sliding_attention"] * 5, "full_attention"],
        "rope_parameters": dict.fromkeys(("sliding_attention", "full_attention"), _PLAIN_ROTARY),
    },
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
}
_SHARED = {"expert_sharing": "outer", "multiple": 2}
_PARTS = {
    "llama": {
        "the default targets": {},
        "q and up in one layer": {"targets": ["q_proj", "up_proj"], "layers": [1], "rslora": True},
    },
    "qwen3_moe": {
        "a lower expert rank": {"rank": 5, "expert_rank": 2, "multiple": 2},
        "a higher expert rank": {"expert_rank": 9},
        "attention alone": {"targets": ["v_proj", "o_proj"]},
        "down alone": {"targets": ["down_proj"]},
        "one expert's up": {"targets": ["experts.3.up_proj"]},
        "shared": _SHARED,
        "shared, a lower expert rank": _SHARED | {"expert_rank": 2},
        "shared, down alone": _SHARED | {"targets": ["down_proj"]},
        "shared, up alone in one layer": _SHARED | {"targets": ["up_proj"], "layers": [1]},
    },
    "qwen2_moe": {"the shared expert alone": {"targets": ["shared_expert.up_proj", "shared_expert.down_proj"]}},
    "granitemoe": {"shared": _SHARED},
    "gpt_oss": {"shared": _SHARED, "down alone": {"targets": ["down_proj"], "expert_rank": 2}},
    "deepseek_v3": {"one latent projection": {"targets": ["kv_a_proj_with_mqa"]}},
    "qwen3_5": {"z alone": {"targets": ["in_proj_z"]}},
    "qwen3_5_moe": {
        "shared": _SHARED | {"targets": ["gate_proj", "up_proj", "down_proj"]},
        "down alone": {"targets": ["down_proj"], "expert_rank": 2},
    },
}


def _with_interval(model, scratch):
    """Published hybrids state how often a layer has full attention, and transformers does not save that."""
    copy = shutil.copytree(model, scratch / model.name)
    config = json.loads((copy / "config.json").read_text())
    decoder = config.get("text_config", config)
    if "linear_attention" in (decoder.get("layer_types") or ()):
        decoder["full_attention_interval"] = decoder["layer_types"].index("full_attention") + 1
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def cases(engine, families, scratch):
    """Each with a title. A family's first has every projection that is not refused, in PiSSA's shape."""
    configs, towers = (_FOR_LLAMA_CPP, ()) if engine == "llama.cpp" else (_PUBLISHED, WITH_TOWERS)
    for family in families or [*FAMILIES, *towers]:
        model = _with_interval(model_of(family, **configs.get(family, {})), scratch)
        every = dict.fromkeys(p.target for p in RandomAdapter(model).architecture.projections)
        taken = []
        for target in every:
            with suppress(InvalidRequestError):
                RandomAdapter(model, targets=[target]).export(scratch / "trial", engine)
                taken.append(target)
        if refused := [target for target in every if target not in taken]:
            print(f"refused  {engine}  {family}: {', '.join(refused) if taken else 'the whole family'}", flush=True)
        for title, settings in ({"all": {"targets": taken, "multiple": 2}} | _PARTS.get(family, {})).items():
            if taken:
                yield f"{family}, {title}", RandomAdapter(model, **settings)
