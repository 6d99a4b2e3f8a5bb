"""Builds an init request from a recipe file and the flags that override it."""

import re
from pathlib import Path
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.toml_file import read_settings

MAX_LAYERS = 4096
_CHOICES = ("dtype", "adapter_dtype", "expert_format", "expert_sharing", "init", "quantize", "schedule")


def build_request(recipe: Path | None, flags: dict[str, Any]) -> InitRequest:
    """A flag that was not given is None."""
    fields = read_settings(recipe) if recipe else {}
    fields |= {name: value for name, value in flags.items() if value is not None}
    if "model" not in fields:
        raise InvalidRequestError("Name a MODEL: before the options, or as `model` in the recipe.")
    return validated(InitRequest, as_fields(fields))


def as_fields(typed: dict[str, Any]) -> dict[str, Any]:
    """Lists, ranges and choices as people type them, as the schemas take them."""
    fields = dict(typed)
    fields |= {name: _words(fields[name]) for name in ("targets", "exclude_targets") if name in fields}
    if "layers" in fields:
        fields["layers"] = parse_layers(fields["layers"])
    return fields | {name: fields[name].lower() for name in _CHOICES if isinstance(fields.get(name), str)}


def parse_layers(value: Any) -> list[int]:
    """Numbers and inclusive ranges, such as `0-3,7`."""
    layers: set[int] = set()
    for word in _words(value):
        match = re.fullmatch(r"([0-9]{1,9})(?:[-–]([0-9]{1,9}))?", word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InvalidRequestError(f"layers: {word!r} is neither a number nor a rising range such as 0-3.")
        layers.update(span[: MAX_LAYERS + 1])
        if len(layers) > MAX_LAYERS:
            raise InvalidRequestError(f"layers: more than {MAX_LAYERS} are named.")
    return sorted(layers)


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in str(item).replace(",", " ").split()]
