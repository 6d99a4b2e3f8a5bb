"""The model families that run on Megatron."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from pissa_serve.actors.models.architecture import Architecture, Shapes, locate_tensors
from pissa_serve.actors.models.decoder_config import DecoderConfig
from pissa_serve.actors.models.description.decoder import Decoder
from pissa_serve.actors.models.families.deepseek import DeepseekV3, Glm4Moe
from pissa_serve.actors.models.families.gemma import Gemma3, Gemma3WithTower
from pissa_serve.actors.models.families.gpt_oss import GptOss
from pissa_serve.actors.models.families.granite import Granite, GraniteMoe
from pissa_serve.actors.models.families.llama import Llama
from pissa_serve.actors.models.families.mistral import Mistral, Mixtral
from pissa_serve.actors.models.families.olmo import Olmo2
from pissa_serve.actors.models.families.phi import Phi3
from pissa_serve.actors.models.families.qwen import Qwen2, Qwen3
from pissa_serve.actors.models.families.qwen_hybrid import Qwen3Next, Qwen35, Qwen35Moe
from pissa_serve.actors.models.families.qwen_moe import Qwen2Moe, Qwen3Moe
from pissa_serve.actors.models.families.smollm import SmolLm3
from pissa_serve.clients.errors import ModelError

FAMILIES: dict[str, type[DecoderConfig]] = {
    "deepseek_v3": DeepseekV3,
    "gemma3_text": Gemma3,
    "glm4_moe": Glm4Moe,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "smollm3": SmolLm3,
}
ALIASES = {"kimi_k2": "deepseek_v3"}
WITH_TOWERS: dict[str, type[DecoderConfig]] = {"gemma3": Gemma3WithTower, "qwen3_5": Qwen35, "qwen3_5_moe": Qwen35Moe}
"""Their `text_config` describes the decoder. The tower is never run."""


def read_architecture(config: Mapping[str, Any], shapes: Shapes) -> Architecture | None:
    """Describe a checkpoint for Megatron, or give None where only transformers can build the model."""
    decoder = read_decoder(config)
    return locate_tensors(decoder, shapes) if decoder else None


def describe(config: Mapping[str, Any]) -> Architecture | None:
    """`read_architecture` from the configuration alone, for a checkpoint that has the usual names."""
    decoder = read_decoder(config)
    return locate_tensors(decoder, None) if decoder else None


def read_decoder(config: Mapping[str, Any]) -> Decoder | None:
    model_type = str(config.get("model_type"))
    family, fields = FAMILIES.get(ALIASES.get(model_type, model_type)), dict(config)
    if model_type in WITH_TOWERS and isinstance(config.get("text_config"), dict):
        family, fields = WITH_TOWERS[model_type], dict(config["text_config"])
        if config.get("tie_word_embeddings"):
            fields["tie_word_embeddings"] = True
    if family is None:
        return None
    try:
        parsed = family.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":  # transformers has a default for everything
            return None
        fault = f"has a bad {first['loc'][0]}" if first["loc"] else "is inconsistent"
        raise ModelError(f"config.json {fault}: {first['msg'].removeprefix('Value error, ')}.") from None
    return parsed.describe() if parsed.runs_on_megatron else None
