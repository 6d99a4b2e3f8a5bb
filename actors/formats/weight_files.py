"""Which files hold a model's weights, and which tensors they hold. The choices are those of transformers."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.formats.tensor_files import TensorEntry, parse_header
from pissa_serve.actors.storage.hub import HubRepository
from pissa_serve.actors.storage.store import ObjectStore, checked_key
from pissa_serve.clients.errors import InvalidRequestError, ModelError

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
NAMED_WEIGHTS = "transformers_weights"
"""The field of config.json that names another file of weights, or another index."""
MAX_FOLDERS = 64


def file_versions(files: ObjectStore | HubRepository, beside: Iterable[str] = ()) -> dict[str, str]:
    """The versions of the files at the top and in the folders of these paths, by path."""
    if isinstance(files, HubRepository):
        return dict.fromkeys(files.sizes, files.commit)
    folders = {"": files}
    for path in beside:
        with suppress(InvalidRequestError):  # a path that leaves the model's folder is not one of its files
            if folder := checked_key(path).rpartition("/")[0]:
                folders[f"{folder}/"] = files.at(folder)
    if len(folders) - 1 > MAX_FOLDERS:
        raise ModelError(f"The files of {files.location} lie in more than {MAX_FOLDERS} sub-folders.")
    return {
        prefix + info.key: f"{info.size}-{info.version}"
        for prefix, folder in folders.items()
        for info in folder.list(recursive=False)
    }


def find_weight_files(
    files: ObjectStore | HubRepository, listing: Mapping[str, str], config: Mapping[str, Any]
) -> list[str]:
    """In the order in which they are loaded. Of an index only the files count, not which tensors it puts in them."""
    first = _first_file(files, listing, config)
    if first.endswith(".safetensors"):
        return [first]
    weight_map = parse_object(files.read(first), files.url(first), ModelError).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(key, str) for key in weight_map.values())):
        raise ModelError(f"{files.url(first)} has no valid weight_map.")
    return sorted(set(weight_map.values()))


def _first_file(files: ObjectStore | HubRepository, listing: Mapping[str, str], config: Mapping[str, Any]) -> str:
    if (named := config.get(NAMED_WEIGHTS)) is not None:
        said = f"The config.json of {files.location} gives {repr(named)[:200]} as {NAMED_WEIGHTS}"
        if not (isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json"))):
            raise ModelError(f"{said}, which is neither a safetensors file nor an index of some.")
        if named not in file_versions(files, [named]):
            raise ModelError(f"{said}, which is not among the model's files.")
        return named
    for usual in (WEIGHTS, WEIGHTS_INDEX):
        if usual in listing:
            return usual
    pickled = any(key.endswith((".bin", ".pt", ".pth", ".ckpt")) for key in listing)
    hint = " Pickled weights can run code and are never loaded: convert them to safetensors." if pickled else ""
    raise ModelError(f"{files.location} has neither {WEIGHTS} nor {WEIGHTS_INDEX}.{hint}")


def read_entries(
    files: ObjectStore | HubRepository, listing: Mapping[str, str], keys: Iterable[str], fp8: bool
) -> dict[str, TensorEntry]:
    """The tensors of these files. Of one that is in several, the last copy counts."""

    def header(key: str) -> dict[str, TensorEntry]:
        if key not in listing:
            raise ModelError(f"{files.location} is incomplete: its index names {key[:200]!r}, which is missing.")
        size, url = files.size(key), files.url(key)
        return parse_header(lambda n: files.read_range(key, 0, n), key, size, url, ModelError, fp8=fp8)

    tensors: dict[str, TensorEntry] = {}
    with ThreadPoolExecutor(8) as pool:
        for entries in pool.map(header, keys):
            if twice := entries.keys() & tensors.keys():
                name = min(twice)
                url = files.url(entries[name].file)
                logger.warning("%s replaces %d tensor(s) of earlier files, such as %s.", url, len(twice), name)
            tensors |= entries
    return tensors
