"""Copy an adapter's tensors between device, host memory and object storage."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.formats.tensor_reader import tensor_bytes
from pissa_serve.actors.storage.store import ObjectStore, record_of
from pissa_serve.clients.errors import StorageError
from pissa_serve.clients.schemas.manifest import FileRecord


@dataclass(frozen=True)
class Spilled:
    """Tensors that lie end to end in one object. It means nothing without this record, and dies with the process."""

    store: ObjectStore
    key: str
    shapes: Mapping[str, torch.Size]
    record: FileRecord


def copy_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Always new buffers, so that swapping is as real without a GPU as with one."""
    copies = {name: _empty(t.shape, device).copy_(t, non_blocking=True) for name, t in tensors.items()}
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return copies


def host_bytes(buffers: Iterable[int]) -> int:
    """What buffers of these sizes take in host memory. torch rounds each pinned one up to a power of two."""
    return sum(1 << (size - 1).bit_length() if size and torch.cuda.is_available() else size for size in buffers)


def spill(tensors: Mapping[str, Tensor], store: ObjectStore, key: str) -> Spilled:
    record = store.write(key, (tensor_bytes(tensor) for tensor in tensors.values() if tensor.numel()))
    return Spilled(store, key, {name: tensor.shape for name, tensor in tensors.items()}, record)


def read_back(spilled: Spilled, device: torch.device) -> dict[str, Tensor]:
    tensors = {name: _empty(shape, torch.device("cpu")) for name, shape in spilled.shapes.items()}
    buffers, offset = [tensor_bytes(tensor) for tensor in tensors.values() if tensor.numel()], 0
    for buffer in buffers:
        spilled.store.read_into(spilled.key, offset, buffer)
        offset += len(buffer)
    if record_of(buffers) != spilled.record:
        raise StorageError(f"{spilled.store.url(spilled.key)} has changed since the adapter was moved there.")
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def _empty(shape: torch.Size, device: torch.device) -> Tensor:
    pinned = device.type == "cpu" and torch.cuda.is_available()
    return torch.empty(shape, dtype=torch.float32, device=device, pin_memory=pinned)
