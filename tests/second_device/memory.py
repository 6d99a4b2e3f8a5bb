"""Which tensors lie on the simulated card, and how full it is."""

import weakref
from dataclasses import dataclass

import torch


@dataclass
class Card:
    present: bool = False
    total_bytes: int = 80 * 2**30
    """Allocating more than this raises `torch.OutOfMemoryError`."""
    allocated_bytes: int = 0
    peak_bytes: int = 0
    runs_kernels: bool = True
    """Without this, Triton launches are only checked and counted, and `torch.empty` on the card gives zeros."""


card = Card()


def on_device(tensor):
    return _marked(tensor, "on_card")


def is_pinned(tensor):
    return _marked(tensor, "pinned")


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def place_on_device(tensor):
    """Mark the storage, which all views share, and count it until it is freed."""
    if on_device(tensor) or tensor.is_meta:
        return
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    if card.allocated_bytes + size > card.total_bytes:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    storage.on_card = True
    card.allocated_bytes += size
    card.peak_bytes = max(card.peak_bytes, card.allocated_bytes)
    weakref.finalize(storage, _free, size)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def _marked(tensor, mark):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), mark, False)


def _free(size):
    card.allocated_bytes -= size
