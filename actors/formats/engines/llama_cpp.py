"""What llama.cpp reads: one GGUF file, whose rows and columns are in the order that its converter gives the model's."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np

from pissa_serve.actors.formats.engines.lora import Lora
from pissa_serve.actors.formats.engines.pairs import Pair, PairTensors, adapted_stacks
from pissa_serve.actors.formats.peft_format import FactorSource
from pissa_serve.actors.formats.projection import HEAD, Projection
from pissa_serve.actors.formats.tensor_files import TensorSpec
from pissa_serve.actors.storage.store import Bytes, ObjectStore
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.manifest import FileRecord

ADAPTER_FILE = "adapter.gguf"
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma3"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "qwen35"),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), "qwen35moe"),
    **{name: name for name in ("granite", "granitemoe", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")},
    "gpt_oss": "gpt-oss",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}
"""Each with llama.cpp's name for its architecture."""
_ROTATES_NEIGHBOURS = {"granite", "granitemoe", "llama", "smollm3"}
"""Their rotary embedding pairs neighbouring features, where transformers pairs a head's two halves."""
_NAMES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "gate_up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "out_proj": "ssm_out",
}


class GgufAdapter:
    command = f"llama-server --model MODEL.gguf --lora THIS_FOLDER/{ADAPTER_FILE}"

    def __init__(self, lora: Lora) -> None:
        lora.check_family("llama.cpp", FAMILIES)
        if lora.adapts_tied_head:
            raise InvalidRequestError(
                f"llama.cpp cannot apply an adapter to {HEAD} where that is tied to the embeddings. Export a merged "
                "model, or train an adapter that leaves it out."
            )
        self._lora, self._architecture = lora, FAMILIES[lora.family]
        self.rank = max(map(lora.rank_of, lora.adapted))
        pairs = (pair for stack in adapted_stacks(lora).values() for pair in self._pairs(stack))
        self.tensors = PairTensors(lora, pairs, lora.settings.scale)

    def write(self, store: ObjectStore, factors: FactorSource) -> dict[str, FileRecord]:
        def content() -> Iterator[Bytes]:
            header = _header(self._architecture, self.tensors.specs)
            yield header + _padding(len(header))
            for key, spec in self.tensors.specs.items():
                yield from self.tensors.content(key, factors)
                yield _padding(spec.nbytes)

        return {ADAPTER_FILE: store.write(ADAPTER_FILE, content())}

    def _pairs(self, stack: list[Projection]) -> Iterator[Pair]:
        first = stack[0]
        rank = self._lora.rank_of(first)
        if first.expert is not None and first.target == "gate_up_proj":  # gpt-oss, where their rows take turns
            for start, target in enumerate(("gate_proj", "up_proj")):
                yield Pair(_keys(first, target), stack, rank, range(start, first.out_features, 2))
        else:
            inputs = self._value_order(first.in_features) if first.target == "out_proj" else None
            yield Pair(_keys(first, first.target), stack, rank, self._output_order(first), inputs)

    def _output_order(self, projection: Projection) -> list[int] | None:
        config, rows = self._lora.decoder_config, projection.out_features
        if projection.target in ("q_proj", "k_proj") and self._architecture in _ROTATES_NEIGHBOURS:
            head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            return _flat(np.arange(rows).reshape(-1, 2, head // 2).swapaxes(1, 2))
        if projection.target in ("in_proj_z", "in_proj_a", "in_proj_b"):
            return self._value_order(rows)
        if projection.target == "in_proj_qkv":
            before = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
            return [*range(before), *(before + row for row in self._value_order(rows - before))]
        return None

    def _value_order(self, features: int) -> list[int]:
        """In a delta net, transformers keeps the value heads of one key head together. llama.cpp deals them out."""
        config = self._lora.decoder_config
        keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
        return _flat(np.arange(features).reshape(keys, values // keys, -1).swapaxes(0, 1))


def _flat(order: np.ndarray) -> list[int]:
    return [int(index) for index in order.flat]


def _keys(projection: Projection, target: str) -> tuple[str, str]:
    if projection.name == HEAD:
        name = "output"
    elif projection.expert is not None:
        name = f"blk.{projection.layer}.{_NAMES[target]}_exps"
    else:
        name = f"blk.{projection.layer}.{_NAMES[target]}{'_shexp' if '.shared_expert' in projection.name else ''}"
    return f"{name}.weight.lora_a", f"{name}.weight.lora_b"


def _header(architecture: str, specs: Mapping[str, TensorSpec]) -> bytes:
    """The library writes only to a path, and a store takes a stream."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, ADAPTER_FILE)
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # llama.cpp divides any other alpha by each tensor's own rank. Zero means a scale of 1.
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
        for key, spec in specs.items():
            kind = gguf.GGMLQuantizationType[spec.dtype]
            writer.add_tensor_info(key, spec.shape, np.dtype(np.float32), spec.nbytes, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return path.read_bytes()


def _padding(size: int) -> bytes:
    return bytes(-size % gguf.GGUF_DEFAULT_ALIGNMENT)
