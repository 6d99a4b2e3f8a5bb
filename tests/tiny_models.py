"""Small random models of every Megatron family, built and saved by transformers."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SHAPE = {
    "vocab_size": 131,  # a prime, so that tensor parallelism has to pad it
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
_QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "attention_bias": True,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32},
    "qwen2_moe": _QWEN_EXPERTS,
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32} | _MULTIPLIERS,
    "granite": {"attention_bias": True, "mlp_bias": True} | _MULTIPLIERS,
    "qwen3_5_text": DELTA_NET | {"attention_bias": True},
    "qwen3_5_moe_text": DELTA_NET | _QWEN_EXPERTS | {"num_key_value_heads": 1},
    "qwen3_next": DELTA_NET | _QWEN_EXPERTS,
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "head_dim": 16,
        "sliding_window": 5,
        "swiglu_limit": 1.0,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "deepseek_v3": {
        "num_key_value_heads": 8,
        "q_lora_rank": 23,  # so that the ranks' shares of it differ
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
        **_DEEPSEEK_EXPERTS,
    },
    "glm4_moe": {"head_dim": 16, "use_qk_norm": True, "n_shared_experts": 2} | _DEEPSEEK_EXPERTS,
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 20,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        },
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {"attention_bias": True},
    "phi3": {"sliding_window": 5, "partial_rotary_factor": 0.75},
}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_TOWERS = {
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
}
WITH_TOWERS = tuple(_TOWERS)


def tiny_model(family, dtype="float32", *, seed=0, fused=False, shard_size="1GB", **config):
    """The folder of a saved model, shared by all tests: copy it before changing it.

    `fused` saves experts as transformers holds them in memory, in 3-D tensors.
    """
    return _saved(family, dtype, seed, fused, shard_size, json.dumps(config, sort_keys=True))


@functools.cache
def tiny_model_with_tower(family, fused=False, tied=True, **decoder):
    """Saved as such models are published, with a head for predicting further tokens besides."""
    text, vision = _TOWERS[family]
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    decoder = SHAPE | FAMILIES[text] | decoder | {"tie_word_embeddings": tied}
    config = AutoConfig.for_model(family, text_config=decoder, vision_config=vision, tie_word_embeddings=tied)
    folder = _new_folder(family)
    _random_model(AutoModelForImageTextToText, config, 0).save_pretrained(folder, save_original_format=not fused)
    extra = {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(64, 64)}
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | extra, folder / "model.safetensors", {"format": "pt"})
    return folder


@functools.cache
def renamed(model, old, new):
    """A copy with a part of its tensors' names replaced."""
    folder = shutil.copytree(model, _new_folder("renamed"), dirs_exist_ok=True)
    tensors = {name.replace(old, new): tensor for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@functools.cache
def tiny_chat_model(family="qwen3", more_words=(), **config):
    """A tiny model with a tokenizer: one token for each byte, ChatML's special tokens and its template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *more_words]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(words[:3])
    template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    folder = tiny_model(family, vocab_size=len(words), max_position_embeddings=4096, **config)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=words[2], pad_token=words[0])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def _saved(family, dtype, seed, fused, shard_size, overrides):
    config = AutoConfig.for_model(family, **(SHAPE | FAMILIES.get(family, {}) | json.loads(overrides)))
    folder, model = _new_folder(family), _random_model(AutoModelForCausalLM, config, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return folder


@torch.no_grad()
def _random_model(kind, config, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = kind.from_config(config, dtype=torch.float32)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            # Norms of one and biases of zero would hide a wrong mapping.
            if name.endswith("_bias") or (tensor.ndim == 1 and isinstance(tensor, torch.nn.Parameter)):
                tensor.add_(0.1 * torch.randn_like(tensor))
            if name.endswith("linear_attn.A_log"):  # or the state would be forgotten within a few tokens
                tensor.sub_(4)
    return model


def _new_folder(family):
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
