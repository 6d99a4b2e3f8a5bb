"""A Hugging Face model as the product finds it: configuration, tensor headers and side files. No weights are read."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, TensorEntry, parse_header
from pissa_serve.actors.storage.hub import HubRepository, cached_repository, open_repository
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import InvalidRequestError, ModelError, StorageError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.manifest import SourceRecord

logger = logging.getLogger(__name__)

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
MAX_CONFIG_BYTES = 16 * 2**20

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CHAT_TEMPLATES = "additional_chat_templates"
# A list of what is known to be data, so that code and pickles never travel, whatever they are called.
_SIDE_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|generation_config|chat_template"
    r"|(video_)?(pre)?processor_config)\.json|(merges|vocab)\.txt|chat_template\.jinja|[\w.-]+\.tiktoken"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\w+)?"
    r"|(licen[cs]e|notice|use_policy)[\w-]*(\.txt|\.md)?"
    rf"|{_CHAT_TEMPLATES}/\w[\w.-]*\.jinja",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ModelSource:
    """Small enough to send to every rank."""

    files: ObjectStore | HubRepository
    config: dict[str, Any]
    tensors: dict[str, TensorEntry]
    side_files: dict[str, int]
    """The sizes of the tokenizer, generation settings, chat templates and licence, by path."""
    stamp: str
    """A hash of the files' sizes and versions. While it stays the same, so does the content."""

    @property
    def name(self) -> str:
        """The Hub id, absolute folder or `s3://` prefix."""
        return self.files.location

    @property
    def revision(self) -> str | None:
        return self.files.commit if isinstance(self.files, HubRepository) else None

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.tensors.items()}

    @property
    def dtype(self) -> DType:
        """The floating-point type that most of the weights have."""
        sizes: Counter[str] = Counter()
        for entry in self.tensors.values():
            sizes[entry.dtype] += entry.nbytes
        return max(FLOAT_CODES, key=lambda dtype: sizes[FLOAT_CODES[dtype]])

    def record(self, fingerprint: str) -> SourceRecord:
        return SourceRecord(
            model=self.name, revision=self.revision, model_type=self.model_type, fingerprint=fingerprint
        )

    def fetch(self, tensors: Iterable[str], first: int) -> None:
        """Download the files of a Hub model that hold these tensors. Reading would do that too, one file at a time.

        Ranks that pass their number as `first` start at different files, and so share a node's download.
        """
        names = sorted({self.tensors[name].file for name in tensors})
        if names and isinstance(self.files, HubRepository):
            first %= len(names)
            for name in names[first:] + names[:first]:
                self.files.download(name)

    def seems_unchanged(self) -> bool:
        """Whether its files still have the sizes and versions that they had when it was resolved."""
        return _stamp(self.files, _listing(self.files), self.tensors, self.side_files) == self.stamp


def is_hub_id(model: str) -> bool:
    """An existing folder wins over a Hub id of the same name."""
    return bool(_HUB_ID.fullmatch(model)) and not os.path.lexists(model)


def resolve_source(model: str, revision: str | None = None) -> ModelSource:
    """Find and check a Hub id, folder or `s3://` prefix."""
    if is_hub_id(model):
        return _from_hub(model, revision)
    if revision is not None:
        raise InvalidRequestError(f"A revision was given, but {model} is not a Hub model.")
    return _describe(open_store(model))


def _from_hub(model: str, revision: str | None) -> ModelSource:
    """While the Hub cannot be reached, a cached copy with all the weights serves."""
    try:
        return _describe(open_repository(model, revision))
    except StorageError as outage:
        with suppress(ModelError):
            if cached := cached_repository(model, revision):
                source = _describe(cached)
                logger.warning("%s Only the files that this machine has cached are used.", outage)
                return source
        raise


def _describe(files: ObjectStore | HubRepository) -> ModelSource:
    listing = _listing(files)
    config = _read_config(files, listing)
    tensors = _read_tensors(files, listing)
    side_files = {key: files.size(key) for key in sorted(listing) if _SIDE_FILE.fullmatch(key)}
    return ModelSource(files, config, tensors, side_files, _stamp(files, listing, tensors, side_files))


def _stamp(
    files: ObjectStore | HubRepository,
    listing: Mapping[str, str],
    tensors: Mapping[str, TensorEntry],
    side_files: Iterable[str],
) -> str:
    used = sorted({CONFIG, *side_files, *(entry.file for entry in tensors.values())})
    versions = [files.location, *((key, listing.get(key)) for key in used)]
    return hashlib.sha256(json.dumps(versions).encode()).hexdigest()


def _listing(files: ObjectStore | HubRepository) -> dict[str, str]:
    """The versions of the files at the top and of the extra chat templates, by path."""
    if isinstance(files, HubRepository):
        return dict.fromkeys(files.sizes, files.commit)
    folders = {"": files, f"{_CHAT_TEMPLATES}/": files.at(_CHAT_TEMPLATES)}
    return {
        prefix + info.key: f"{info.size}-{info.version}"
        for prefix, folder in folders.items()
        for info in folder.list(recursive=False)
    }


def _read_config(files: ObjectStore | HubRepository, listing: Mapping[str, str]) -> dict[str, Any]:
    if not listing:
        raise ModelError(f"There is no model at {files.location}: it is not a folder with files in it.")
    if CONFIG not in listing:
        hint = " It holds an adapter: name its base model instead." if "adapter_config.json" in listing else ""
        raise ModelError(f"{files.location} has no {CONFIG}, so it is not a Hugging Face model.{hint}")
    config = parse_object(files.read(CONFIG, MAX_CONFIG_BYTES), files.url(CONFIG), ModelError)
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"{files.url(CONFIG)} does not name a model_type.")
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and (scheme := part.get("quantization_config") or part.get("quantization")):
            method = f" ({scheme['quant_method']})" if isinstance(scheme, dict) and "quant_method" in scheme else ""
            raise ModelError(f"{files.location} is quantized{method}. Use the unquantized model.")
    return config


def _read_tensors(files: ObjectStore | HubRepository, listing: Mapping[str, str]) -> dict[str, TensorEntry]:
    def header(key: str) -> dict[str, TensorEntry]:
        if key not in listing:
            raise ModelError(f"{files.location} is incomplete: its index names {key[:200]!r}, which is missing.")
        return parse_header(lambda n: files.read_range(key, 0, n), key, files.size(key), files.url(key), ModelError)

    weight_map = {} if WEIGHTS in listing else _read_index(files, listing)
    tensors: dict[str, TensorEntry] = {}
    with ThreadPoolExecutor(8) as pool:
        for entries in pool.map(header, sorted(set(weight_map.values())) or [WEIGHTS]):
            if twice := entries.keys() & tensors.keys():
                raise ModelError(f"{files.location} is damaged: {min(twice)} is in two of its files.")
            tensors |= entries
    if missing := weight_map.keys() - tensors.keys():
        raise ModelError(f"{files.location} is incomplete: {min(missing)} is in its index but not in its files.")
    if not any(entry.dtype in FLOAT_CODES.values() for entry in tensors.values()):
        raise ModelError(f"{files.location} has no float32, bfloat16 or float16 weights.")
    return tensors


def _read_index(files: ObjectStore | HubRepository, listing: Mapping[str, str]) -> dict[str, str]:
    if WEIGHTS_INDEX not in listing:
        pickled = any(key.endswith((".bin", ".pt", ".pth", ".ckpt")) for key in listing)
        hint = " Pickled weights can run code and are never loaded: convert them to safetensors." if pickled else ""
        raise ModelError(f"{files.location} has neither {WEIGHTS} nor {WEIGHTS_INDEX}.{hint}")
    weight_map = parse_object(files.read(WEIGHTS_INDEX), files.url(WEIGHTS_INDEX), ModelError).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(key, str) for key in weight_map.values())):
        raise ModelError(f"{files.url(WEIGHTS_INDEX)} has no valid weight_map.")
    return weight_map
