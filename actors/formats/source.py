"""A Hugging Face model as the product finds it: configuration, tensor headers and side files. No weights are read."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.formats.quantization import Format, read_scheme, without_scheme
from pissa_serve.actors.formats.quantized_entries import QuantizedEntry, float_tensors, stored_tensors
from pissa_serve.actors.formats.tensor_files import FLOAT_CODES, TensorEntry
from pissa_serve.actors.formats.weight_files import file_versions, find_weight_files, read_entries
from pissa_serve.actors.storage.hub import HubRepository, cached_repository, open_repository
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import InvalidRequestError, ModelError, StorageError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.manifest import SourceRecord

logger = logging.getLogger(__name__)

CONFIG = "config.json"
MAX_CONFIG_BYTES = 16 * 2**20

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ADAPTER_CONFIG = "adapter_config.json"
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
    """Small enough to send to every rank. `config` and `tensors` show a quantized model as the same one in floats."""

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
    def quantization(self) -> Format | None:
        return next((entry.format for entry in self.tensors.values() if isinstance(entry, QuantizedEntry)), None)

    @property
    def dtype(self) -> DType:
        """The floating-point type that most of the weights have. For a quantized model, config.json's comes first."""
        if self.quantization:
            parts = [part for part in (self.config, self.config.get("text_config")) if isinstance(part, dict)]
            stated = [part.get(key) for part in parts for key in ("dtype", "torch_dtype")]
            if known := [dtype for name in stated for dtype in FLOAT_CODES if dtype == name]:
                return known[0]
        sizes: Counter[str] = Counter()
        for entry in self.tensors.values():
            if not isinstance(entry, QuantizedEntry):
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
        names = _files_of({name: self.tensors[name] for name in tensors})
        if names and isinstance(self.files, HubRepository):
            first %= len(names)
            for name in names[first:] + names[:first]:
                self.files.download(name)

    def seems_unchanged(self) -> bool:
        """Whether its files still have the sizes and versions that they had when it was resolved."""
        listing = _listing(self.files, _files_of(self.tensors))
        return _stamp(self.files, listing, self.tensors, self.side_files) == self.stamp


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
    scheme = read_scheme(config, files.location)
    weight_files = find_weight_files(files, listing, config)
    if any("/" in key for key in weight_files):
        listing = _listing(files, weight_files)
    tensors = read_entries(files, listing, weight_files, fp8=scheme is not None and scheme.format == "FP8")
    if scheme is not None:
        config, tensors = without_scheme(config), float_tensors(tensors, scheme, files.location)
    if not any(entry.dtype in FLOAT_CODES.values() for entry in tensors.values()):
        raise ModelError(f"{files.location} has no float32, bfloat16 or float16 weights.")
    side_files = {key: files.size(key) for key in sorted(listing) if _SIDE_FILE.fullmatch(key)}
    return ModelSource(files, config, tensors, side_files, _stamp(files, listing, tensors, side_files))


def _stamp(
    files: ObjectStore | HubRepository,
    listing: Mapping[str, str],
    tensors: Mapping[str, TensorEntry],
    side_files: Iterable[str],
) -> str:
    used = sorted({CONFIG, *side_files, *_files_of(tensors)})
    versions = [files.location, *((key, listing.get(key)) for key in used)]
    return hashlib.sha256(json.dumps(versions).encode()).hexdigest()


def _files_of(tensors: Mapping[str, TensorEntry]) -> list[str]:
    return sorted({entry.file for entry in stored_tensors(tensors).values()})


def _listing(files: ObjectStore | HubRepository, weight_files: Iterable[str] = ()) -> dict[str, str]:
    """The versions of the files at the top, of the extra chat templates and of the weights, by path."""
    return file_versions(files, [f"{_CHAT_TEMPLATES}/*", *weight_files])


def _read_config(files: ObjectStore | HubRepository, listing: Mapping[str, str]) -> dict[str, Any]:
    if not listing:
        raise ModelError(f"There is no model at {files.location}: it is not a folder with files in it.")
    if CONFIG not in listing:
        hint = " It holds an adapter: name its base model instead." if _ADAPTER_CONFIG in listing else ""
        raise ModelError(f"{files.location} has no {CONFIG}, so it is not a Hugging Face model.{hint}")
    if _ADAPTER_CONFIG in listing:
        raise ModelError(
            f"{files.location} holds an adapter ({_ADAPTER_CONFIG}), which transformers would apply on loading the "
            "model. Merge it into the weights, or move it to a folder of its own and name the model without it."
        )
    config = parse_object(files.read(CONFIG, MAX_CONFIG_BYTES), files.url(CONFIG), ModelError)
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"{files.url(CONFIG)} does not name a model_type.")
    return config
