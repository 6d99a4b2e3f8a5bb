"""Checkpoints of real models' shapes, with random weights whose spectra decay as trained ones do."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.matrices import synthetic
from pissa_serve.actors.formats.tensor_files import TensorSpec, encode_file
from pissa_serve.actors.formats.tensor_reader import tensor_bytes
from pissa_serve.actors.storage.store import open_store

QWEN = {
    "vocab_size": 151_936,
    "head_dim": 128,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
QWEN_8B = QWEN | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
QWEN_30B = QWEN | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}


def save_model(folder: Path, fields: dict[str, Any]) -> None:
    """Stream a checkpoint out, with one tensor per expert as Qwen's releases have."""
    config = AutoConfig.for_model(**fields)
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items() if parameter.ndim < 3}
    for name in (name for name in parameters if name.endswith("experts.down_proj")):
        count, hidden, width = parameters[name].shape
        for part, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))):
            shapes |= {name.replace("down_proj", f"{expert}.{part}_proj.weight"): shape for expert in range(count)}
    pattern = functools.cache(lambda long, short: synthetic(long, short).bfloat16())

    def content(name: str) -> Iterator[memoryview]:
        shape = shapes[name]
        if "_proj" not in name:
            yield tensor_bytes(torch.full(shape, 0.02, dtype=torch.bfloat16))
            return
        matrix = pattern(max(shape), min(shape))
        matrix = matrix * (torch.randint(2, matrix.shape[1:]) * 2 - 1)  # other vectors, the same spectrum
        yield tensor_bytes(matrix if shape[0] >= shape[1] else matrix.T)

    specs = {name: TensorSpec("BF16", shape) for name, shape in sorted(shapes.items())}
    open_store(str(folder)).write("model.safetensors", encode_file(specs, content))
    config.save_pretrained(folder)
