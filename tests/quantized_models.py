"""Quantize tensors and saved models as the publishers do, and dequantize them with code that is not ours."""

import json
import re
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file


@dataclass(frozen=True)
class Fp8:
    """As DeepSeek-V3 and Qwen's `-FP8` models. The oracle is the formula, block by block in fp64."""

    block: tuple | None = (16, 32)
    scales: torch.dtype = torch.float32
    targets = r"_proj(\.weight)?$"

    @property
    def config(self):
        fields = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic" if self.block else "static"}
        fields |= {"weight_block_size": self.block, "modules_to_not_convert": ["lm_head"]}
        return fields | ({"scale_fmt": "ue8m0"} if self.scales.itemsize == 1 else {})

    def quantize(self, name, weight):
        """The stored tensors by name, and the floats that they stand for."""
        *stack, rows, columns = weight.shape
        height, width = self.block or (rows, columns)
        scales = torch.empty(*stack, len(range(0, rows, height)), len(range(0, columns, width)))
        codes, floats = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty(weight.shape)
        for row in range(scales.shape[-2]):
            for column in range(scales.shape[-1]):
                block = ..., slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
                scale = weight[block].float().abs().amax((-2, -1), keepdim=True) / 440
                scale = scale.log2().ceil().exp2() if self.scales.itemsize == 1 else scale.to(self.scales).float()
                codes[block] = (weight[block] / scale).to(codes.dtype)
                floats[block] = codes[block].double() * scale.double()
                scales[..., row, column] = scale[..., 0, 0]
        scales = (scales.log2() + 127).byte().view(self.scales) if self.scales.itemsize == 1 else scales.to(self.scales)
        if self.block is None:
            unused = {name.replace(".weight", ".activation_scale"): torch.tensor(0.5)}
            return {name: codes, f"{name}_scale_inv": scales.squeeze(), **unused}, floats
        return {name: codes, f"{name}_scale_inv": scales}, floats


@dataclass(frozen=True)
class Mxfp4:
    """As gpt-oss, with random codes. The oracle is transformers' dequantizer."""

    exponents: tuple = (119, 124)
    targets = r"experts\.\w+_proj$"

    @property
    def config(self):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

    def quantize(self, name, weight):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(*self.exponents, blocks.shape[:-1], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


@dataclass(frozen=True)
class Int4:
    """As Kimi K2 Thinking. compressed-tensors packs the weights, and is the oracle."""

    group: int | None = 32
    scales: torch.dtype = torch.bfloat16
    targets = r"_proj\.weight$"

    @property
    def config(self):
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "dynamic": False, "actorder": None}
        weights |= {"strategy": "group" if self.group else "channel", "group_size": self.group}
        group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "output_activations": None}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head"],
            "kv_cache_scheme": None,
        }

    def quantize(self, name, weight):
        from compressed_tensors.compressors import PackedQuantizationCompressor
        from compressed_tensors.quantization import QuantizationScheme

        scheme, weight = QuantizationScheme(**self.config["config_groups"]["group_0"]), weight.to(self.scales)
        scales = weight.unflatten(1, (-1, self.group or weight.shape[1])).abs().amax(2) / 7.5
        parts = PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, scheme)
        floats = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, floats


def save_tensors(folder, tensors, files=1):
    """Dealt out in turn, so that with several files a tensor's codes and scales lie apart."""
    folder.mkdir(parents=True, exist_ok=True)
    names = ["model.safetensors"] if files == 1 else [f"model-{number}.safetensors" for number in range(files)]
    weight_map = {name: names[number % files] for number, name in enumerate(tensors)}
    for file in names:
        own = {name: tensor.contiguous() for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def quantized_twins(model, scheme, folder, files=2):
    """From a model in one file: a quantized copy, and a copy that holds the same numbers as floats."""
    stored, floats = {}, {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, tensor in load_file(model / "model.safetensors").items():
            chosen = re.search(scheme.targets, name)
            parts, floats[name] = scheme.quantize(name, tensor) if chosen else ({name: tensor}, tensor)
            stored |= parts
    quantized, twin = folder / "quantized", folder / "twin"
    for copy, tensors, count in ((quantized, stored, files), (twin, floats, 1)):
        shutil.copytree(model, copy, ignore=shutil.ignore_patterns("*.safetensors"))
        save_tensors(copy, tensors, count)
    config = json.loads((model / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | {"quantization_config": scheme.config}))
    return quantized, twin
