"""What identifies a model's weights, however they are split into files. Quantized ones count as they are stored."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from pissa_serve.actors.formats.byte_reader import ByteReader
from pissa_serve.actors.formats.quantized_entries import stored_tensors
from pissa_serve.actors.formats.tensor_files import TensorEntry
from pissa_serve.actors.storage.store import record_of
from pissa_serve.clients.errors import ModelError


def tensor_digests(reader: ByteReader, names: Iterable[str] | None = None) -> dict[str, str]:
    """The SHA-256 of each of these stored tensors, or of all."""
    return {name: record_of(reader.chunks(name)).sha256 for name in (reader.stored if names is None else names)}


def hashing_shares(tensors: Mapping[str, TensorEntry], files_read: Sequence[Set[str]]) -> list[list[str]]:
    """Each rank's tensors. The ranks that have read a file share it out, so that no node downloads one to hash it."""
    tensors = stored_tensors(tensors)
    by_file: dict[str, list[str]] = defaultdict(list)
    for name in sorted(tensors, key=lambda name: (tensors[name].file, tensors[name].offset)):
        by_file[tensors[name].file].append(name)
    shares: list[list[str]] = [[] for _ in files_read]
    for number, (file, names) in enumerate(by_file.items()):
        readers = [rank for rank, files in enumerate(files_read) if file in files] or [number % len(shares)]
        total, before = sum(tensors[name].nbytes for name in names) + 1, 0
        for name in names:
            shares[readers[before * len(readers) // total]].append(name)
            before += tensors[name].nbytes
    return shares


def check_same_weights(model: str, found: str, expected: str) -> None:
    if found != expected:
        raise ModelError(
            f"The files of {model} have changed since the pool loaded them (fingerprint {found[:12]}, "
            f"not {expected[:12]}). Put the earlier ones back."
        )


def fingerprint(tensors: Mapping[str, TensorEntry], digests: Mapping[str, str]) -> str:
    """SHA-256 over one JSON line `[name,dtype,shape,sha256]` per stored tensor, in order of name."""
    whole = hashlib.sha256()
    for name, entry in sorted(stored_tensors(tensors).items()):
        line = json.dumps([name, entry.dtype, entry.shape, digests[name]], separators=(",", ":"))
        whole.update(f"{line}\n".encode())
    return whole.hexdigest()
