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
class StoredTensors:
    """Tensors that lie end to end in one object. It means nothing without this record, and dies with the process."""

    store: ObjectStore
    key: str
    shapes: Mapping[str, torch.Size]
    record: FileRecord


def copy_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Always new buffers, so that swapping is as real without a GPU as with one."""
    copies = {name: _empty(t.shape, device).copy_(t, non_blocking=True) for name, t in tensors.items()}
    if torch.cuda.is_available():
        torch.cuda.current_stream().synchronize()
    return copies


class SideCopies:
    """Copies to the device that run beside what it computes. On a CPU they are done at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._targets: list[Tensor] = []
        """Held until `join`, so that the main stream cannot be given memory that is still being written."""

    def begin(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The copies may be used after `join`. torch keeps a pinned source's memory until it has been read."""
        if self._stream is None:
            return copy_tensors(tensors, self._device)
        # They are allocated on the main stream, which will use and free them, and may still be using their memory.
        copies = {name: _empty(tensor.shape, self._device) for name, tensor in tensors.items()}
        self._targets += copies.values()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for name, tensor in tensors.items():
                copies[name].copy_(tensor, non_blocking=True)
        return copies

    def join(self) -> None:
        """The device waits for the copies. The host does not."""
        if self._stream is not None and self._targets:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._targets.clear()


def host_bytes(buffers: Iterable[int]) -> int:
    """What buffers of these sizes take in host memory. torch rounds each pinned one up to a power of two."""
    return sum(1 << (size - 1).bit_length() if size and torch.cuda.is_available() else size for size in buffers)


def spill(tensors: Mapping[str, Tensor], store: ObjectStore, key: str) -> StoredTensors:
    record = store.write(key, (tensor_bytes(tensor) for tensor in tensors.values() if tensor.numel()))
    return StoredTensors(store, key, {name: tensor.shape for name, tensor in tensors.items()}, record)


def read_back(stored: StoredTensors) -> dict[str, Tensor]:
    """Into host memory."""
    tensors = {name: _empty(shape, torch.device("cpu")) for name, shape in stored.shapes.items()}
    buffers, offset = [tensor_bytes(tensor) for tensor in tensors.values() if tensor.numel()], 0
    for buffer in buffers:
        stored.store.read_into(stored.key, offset, buffer)
        offset += len(buffer)
    if record_of(buffers) != stored.record:
        raise StorageError(f"{stored.store.url(stored.key)} has changed since the adapter was moved there.")
    return tensors


def _empty(shape: torch.Size, device: torch.device) -> Tensor:
    pinned = device.type == "cpu" and torch.cuda.is_available()
    return torch.empty(shape, dtype=torch.float32, device=device, pin_memory=pinned)
