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
    generator = torch.Generator().manual_seed(0)

    def content(name: str) -> Iterator[memoryview]:
        shape = shapes[name]
        if len(shape) == 1:
            yield tensor_bytes(torch.ones(shape, dtype=torch.bfloat16))
        elif "_proj" in name:
            matrix = pattern(max(shape), min(shape))
            signs = torch.randint(2, matrix.shape[1:], generator=generator) * 2 - 1  # other vectors, the same spectrum
            yield tensor_bytes(matrix * signs if shape[0] >= shape[1] else (matrix * signs).T)
        else:
            # Embeddings outweigh what the layers add, so random tokens spread evenly over the experts.
            deviation = 1.0 if "embed_tokens" in name else 0.02
            yield tensor_bytes(torch.empty(shape, dtype=torch.bfloat16).normal_(0, deviation, generator=generator))

    specs = {name: TensorSpec("BF16", shape) for name, shape in sorted(shapes.items())}
    open_store(str(folder)).write("model.safetensors", encode_file(specs, content))
    config.save_pretrained(folder)
