"""Loads a model's tokenizer and generation settings."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pissa_serve.actors.formats.source import CONFIG, resolve_source
from pissa_serve.clients.errors import ModelError

GENERATION = "generation_config.json"
_ADVICE = "Name a Hub id or a folder that has one with --tokenizer."


@contextmanager
def _for_transformers(location: str) -> Iterator[str]:
    """It reads folders and the Hub, so the small files of an s3:// model are copied."""
    if not location.lower().startswith("s3://"):
        yield location
        return
    if find_spec("boto3") is None or find_spec("torch") is None:
        raise ModelError(f"Reading {location} needs pissa-serve[server]. {_ADVICE}")
    source = resolve_source(location)
    with tempfile.TemporaryDirectory() as folder:
        for name in (CONFIG, *source.side_files):
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(source.files.read(name))
        yield folder


def load_tokenizer(location: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    with _for_transformers(location) as place:
        try:
            tokenizer = AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=False)
        except Exception as error:  # transformers raises many kinds
            cause = str(error).strip().partition("\n")[0][:300]
            raise ModelError(f"Cannot load a tokenizer from {location}. {_ADVICE} ({cause})") from None
    # For a model without a tokenizer's files, transformers makes up one with no words.
    if not tokenizer.is_fast or set(tokenizer.encode("a 1", add_special_tokens=False)) <= {*tokenizer.all_special_ids}:
        raise ModelError(f"{location} has no tokenizer.json. {_ADVICE}")
    return tokenizer


def load_generation(location: str, revision: str | None) -> dict[str, Any]:
    """The model's generation settings, or else the tokens that its config.json names. Empty if it has neither here."""
    with _for_transformers(location) as place:
        if generation := _document(place, GENERATION, revision):
            return generation
        config = _document(place, CONFIG, revision)
    stated = (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}
    return {key: stated[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if stated.get(key) is not None}


def _document(place: str, name: str, revision: str | None) -> dict[str, Any]:
    from transformers.utils import cached_file

    if Path(place).is_absolute() and not Path(place).is_dir():  # a folder of the server's
        return {}
    try:
        path = cached_file(place, name, revision=revision)
    except OSError:
        return {}
    try:
        return dict(json.loads(Path(path).read_bytes())) if path else {}
    except (OSError, ValueError, TypeError):
        raise ModelError(f"The model's {name} cannot be read as a JSON object.") from None
