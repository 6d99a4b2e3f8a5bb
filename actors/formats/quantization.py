"""How a config.json says that the weights are quantized. What cannot be read is refused here, by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pissa_serve.clients.errors import ModelError

Format = Literal["FP8", "MXFP4", "INT4"]
READABLE = "block FP8, MXFP4 and compressed-tensors' symmetric INT4"


@dataclass(frozen=True)
class Scheme:
    """Which tensors are quantized is not part of it. Their dtypes tell, so lists of modules need no matching."""

    format: Format
    blocks: tuple[tuple[int | None, int | None], ...]
    """The rows and columns that may share a scale. None stands for all of them."""


class _UnreadableError(Exception):
    """Says what is wrong with a variant of a known method."""


def read_scheme(config: Mapping[str, Any], model: str) -> Scheme | None:
    """None for a model that is not quantized."""
    parts: list[Any] = [config, config.get("text_config")]
    found = [part[key] for part in parts for key in _scheme_keys(part)]
    if not found:
        return None
    fields = found[0] if isinstance(found[0], dict) else {}
    method = str(fields.get("quant_method") or "")
    if not method and (fields.get("load_in_4bit") or fields.get("load_in_8bit")):
        method = "bitsandbytes"
    try:
        if method == "fp8":
            return _fp8(fields)
        if method == "mxfp4":
            return Scheme("MXFP4", ((1, 32),))
        if method == "compressed-tensors":
            return _int4(fields)
    except _UnreadableError as variant:
        method += f" with {variant}"
    named = f" ({method[:200]})" if method else ""
    raise ModelError(f"{model} is quantized{named}. Only {READABLE} can be read: use the unquantized model.")


def without_scheme(config: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration of the same model in floats."""
    plain = {key: value for key, value in config.items() if key not in _scheme_keys(config)}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = without_scheme(text)
    return plain


def _scheme_keys(config: object) -> list[str]:
    if not isinstance(config, Mapping):
        return []
    keys = [key for key in ("quantization_config", "quantization") if config.get(key)]
    early = config.get("compression_config")  # where the first releases of compressed-tensors put it
    return [*keys, "compression_config"] if isinstance(early, dict) and early.get("config_groups") else keys


def _fp8(fields: Mapping[str, Any]) -> Scheme:
    _require(fields, fmt=(None, "e4m3"), expert_dtype=(None, "fp8"))
    match fields.get("weight_block_size", [128, 128]):
        case None:
            return Scheme("FP8", ((None, None),))
        case [rows, columns] if _is_size(rows) and _is_size(columns):
            return Scheme("FP8", ((rows, columns),))
        case other:
            raise _UnreadableError(f"weight_block_size {other}")


def _int4(fields: Mapping[str, Any]) -> Scheme:
    _require(fields, format=("pack-quantized",))
    _require(_object(fields, "sparsity_config"), format=(None, "dense"))
    _forbid(fields, "kv_cache_scheme", "transform_config")
    groups = _object(fields, "config_groups")
    if not groups:
        raise _UnreadableError("no config_groups")
    sizes = []
    for name in groups:
        group = _object(groups, name)
        _require(group, format=(None, "pack-quantized"))
        _forbid(group, "input_activations", "output_activations")
        sizes.append(_group_size(_object(group, "weights")))
    return Scheme("INT4", tuple((1, size) for size in dict.fromkeys(sizes)))


def _group_size(weights: Mapping[str, Any]) -> int | None:
    _require(weights, type=(None, "int"), num_bits=(4,), strategy=(None, "group", "channel"))
    if not weights.get("symmetric", True):
        raise _UnreadableError("asymmetric weights, which have zero points")
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise _UnreadableError(f"actorder {weights['actorder']}, which reorders columns by g_idx")
    size = weights.get("group_size")
    if weights.get("strategy") == "channel" or size == -1:
        return None
    if not _is_size(size):
        raise _UnreadableError(f"group_size {size}")
    return size


def _require(fields: Mapping[str, Any], **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        if fields.get(name) not in values:
            raise _UnreadableError(f"{name} {fields.get(name)}")


def _forbid(fields: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise _UnreadableError(name)


def _object(fields: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = fields.get(name) or {}
    if not isinstance(value, dict):
        raise _UnreadableError(f"{name} {value}")
    return value


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31
