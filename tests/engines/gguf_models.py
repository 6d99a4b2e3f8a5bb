"""A model as fp32 GGUF, in the layout of llama.cpp's converter, which its conda package leaves out.

Tokens are only numbered. That the rest is right shows in the base's log-probabilities, which must be transformers'.
"""

import gguf
import torch

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "attention_scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "sliding_window": "sliding_window",
    "ssm_conv_kernel": "linear_conv_kernel_dim",
    "ssm_state_size": "linear_key_head_dim",
    "ssm_group_count": "linear_num_key_heads",
    "ssm_time_step_rank": "linear_num_value_heads",
}


def write_gguf(model, path):
    """`model` is transformers'."""
    config = model.config
    writer = gguf.GGUFWriter(path, ARCHITECTURES.get(config.model_type, config.model_type))
    _add_settings(writer, config)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{number}" for number in range(config.vocab_size)])
    for name, tensor in gguf_tensors(model).items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_tensors(model):
    config, tensors = model.config, {}
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        for part, values in _converted(name, tensor.detach(), config, architecture):
            found = names.get_name(part, try_suffixes=(".weight", ".bias"))
            if architecture in ("gpt-oss", "qwen35", "qwen35moe"):
                found = found.replace("ffn_norm", "post_attention_norm")
            tensors[found] = values
    return tensors


def _add_settings(writer, config):
    for setting, fields in _SETTINGS.items():
        if value := next(filter(None, (getattr(config, field, None) for field in fields.split())), None):
            getattr(writer, f"add_{setting}")(value)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("sliding_attention", config.rope_parameters)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(int(head * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_freq_base_swa(rope["rope_theta"])
    if hasattr(config, "linear_num_value_heads"):
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([1, 1, 1, 0])  # text has the same position on every axis


def _converted(name, tensor, config, architecture):
    if ".experts." in name:
        yield from _experts(name, tensor, architecture)
        return
    if architecture in ("llama", "granite", "granitemoe", "smollm3") and (".q_proj." in name or ".k_proj." in name):
        heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
        tensor = torch.stack(tensor.unflatten(0, (heads, -1)).chunk(2, 1), 2).flatten(0, 2)
    if architecture in ("gemma3", "qwen35", "qwen35moe") and "norm." in name and "linear_attn" not in name:
        tensor = tensor + 1
    if ".linear_attn." in name and ".norm." not in name:
        tensor = _delta_net(name, tensor, config)
    name = name.replace("dt_bias", "dt_proj.bias").replace(".sinks", ".sinks.weight")
    yield name.replace("block_sparse_moe.router", "mlp.gate"), tensor


def _experts(name, tensor, architecture):
    block, _, target = name.replace("block_sparse_moe", "mlp").rpartition(".")
    kind = "bias" if target.endswith("_bias") else "weight"
    if architecture == "gpt-oss" and kind == "weight":
        tensor = tensor.mT
    if target.startswith("down_proj"):
        yield f"{block}.down_proj.{kind}", tensor
        return
    gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
    yield f"{block}.gate_proj.{kind}", gate
    yield f"{block}.up_proj.{kind}", up


def _delta_net(name, tensor, config):
    keys, per_key = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads

    def tiled(rows):
        heads = rows.chunk(keys * per_key)
        return torch.cat([heads[key * per_key + turn] for turn in range(per_key) for key in range(keys)])

    if ".out_proj." in name:
        return tiled(tensor.T).T
    if ".in_proj_qkv." in name or ".conv1d." in name:
        rows, before = tensor.squeeze(), 2 * keys * config.linear_key_head_dim
        return torch.cat((rows[:before], tiled(rows[before:])))
    return tiled(-tensor.exp() if name.endswith("A_log") else tensor)
