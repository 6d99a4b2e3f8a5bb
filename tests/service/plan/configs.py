"""Folders with the configurations of released models."""

import json
import math
import struct

import torch
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
QWEN_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def config_only(folder, fields, **more):
    AutoConfig.for_model(**fields, dtype="bfloat16").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | more))
    return folder


def parameter_shapes(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}


def weight_bytes(folder):
    return 2 * sum(map(math.prod, parameter_shapes(folder).values()))


def hollow_model(folder, fields):
    """With weights of their full size, in a sparse file that takes no room."""
    header, end = {}, 0
    for name, shape in parameter_shapes(config_only(folder, fields)).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)
    return folder
