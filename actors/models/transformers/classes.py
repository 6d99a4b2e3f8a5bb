"""Build any causal language model with transformers' own classes, never with a checkpoint's code."""

from collections.abc import Mapping
from typing import Any

from pissa_serve.clients.errors import ModelError


def causal_class(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """The class that `AutoModelForCausalLM` would load, and the configuration that it would be given."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        reason = "needs its own code, which is never run" if "auto_map" in config else "is unknown to transformers"
        raise ModelError(f"The model type {model_type!r} {reason}.")
    config_class = CONFIG_MAPPING[model_type]
    if config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"The model type {model_type!r} is not a causal language model.")
    # A configuration can name attention or expert kernels, which transformers would fetch from the Hub and run.
    plain = {key: value for key, value in config.items() if not key.endswith("_implementation")}
    try:
        parsed = config_class.from_dict(config_class._decode_special_floats(plain))  # how JSON holds an infinity
    except Exception as error:
        raise ModelError(f"transformers refuses this config.json: {error}") from None
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    if model_class.config_class is config_class.sub_configs.get("text_config"):
        parsed = parsed.get_text_config()
    return model_class, parsed
