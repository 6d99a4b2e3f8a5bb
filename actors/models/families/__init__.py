"""The model families that run on Megatron."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from pissa_serve.actors.models.architecture import EMBEDDING, Architecture, Shapes, locate_tensors
from pissa_serve.actors.models.decoder_config import DecoderConfig
from pissa_serve.actors.models.families.granite import GraniteMoe
from pissa_serve.actors.models.families.llama import Llama
from pissa_serve.actors.models.families.mistral import Mistral, Mixtral
from pissa_serve.actors.models.families.qwen import Qwen2, Qwen3
from pissa_serve.actors.models.families.qwen_moe import Qwen2Moe, Qwen3Moe
from pissa_serve.clients.errors import ModelError

FAMILIES: dict[str, type[DecoderConfig]] = {
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def read_architecture(config: Mapping[str, Any], shapes: Shapes) -> Architecture | None:
    """Describe a checkpoint for Megatron, or give None where only transformers can build the model."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or EMBEDDING not in shapes:
        return None
    try:
        parsed = family.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"has a bad {first['loc'][0]}" if first["loc"] else "is inconsistent"
        raise ModelError(f"config.json {fault}: {first['msg'].removeprefix('Value error, ')}.") from None
    return locate_tensors(parsed, shapes) if parsed.runs_on_megatron else None
