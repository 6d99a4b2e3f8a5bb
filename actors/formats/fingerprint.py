"""What identifies a model's weights, however they are split into files."""

import hashlib
import json
from collections.abc import Mapping

from pissa_serve.actors.formats.byte_reader import ByteReader
from pissa_serve.actors.formats.tensor_files import TensorSpec
from pissa_serve.actors.storage.store import record_of


def tensor_digests(reader: ByteReader, share: int = 0, shares: int = 1) -> dict[str, str]:
    """The SHA-256 of each tensor in one of `shares` runs of about equal size. Together the runs cover the model."""
    total = sum(entry.nbytes for entry in reader.entries.values()) + 1
    digests, before = {}, 0
    for name, entry in sorted(reader.entries.items(), key=lambda item: (item[1].file, item[1].offset)):
        if before * shares // total == share:
            digests[name] = record_of(reader.chunks(name)).sha256
        before += entry.nbytes
    return digests


def fingerprint(tensors: Mapping[str, TensorSpec], digests: Mapping[str, str]) -> str:
    """SHA-256 over one JSON line `[name,dtype,shape,sha256]` per tensor, in order of name."""
    whole = hashlib.sha256()
    for name in sorted(tensors):
        line = json.dumps([name, tensors[name].dtype, tensors[name].shape, digests[name]], separators=(",", ":"))
        whole.update(f"{line}\n".encode())
    return whole.hexdigest()
