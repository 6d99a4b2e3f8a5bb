"""Counts what a card would be asked to do, and how often the host would wait for it."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch
from torch._C import DispatchKey
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.second_device.memory import card, tensors_in

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
NO_KERNEL = ALLOCATIONS | {"_unsafe_view", "unsafe_split", "set_", "resize_", "_local_scalar_dense"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
READS = {
    *("_local_scalar_dense", "equal", "allclose"),  # the result is a Python value
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),  # its size
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),  # the host looks at cuSOLVER's status
}


@dataclass
class Counts:
    """Each by name. `counts.operations.total()` is their number."""

    operations: Counter = field(default_factory=Counter)
    """On the card, without views and empty allocations. A Triton launch is `triton:` and its kernel's name."""
    reads: Counter = field(default_factory=Counter)
    """Where the host waits for the card. Copies to the host are among them."""
    to_device: Counter = field(default_factory=Counter)
    to_host: Counter = field(default_factory=Counter)
    trace: list = field(default_factory=list)
    """The operations in order, each as its name and its tensor arguments' shapes."""


_open_counts = []


@contextmanager
def count_work():
    """Count on the second device, in all threads. On a plain CPU, this thread's tensors all count as the card's."""
    counts = Counts()
    with ExitStack() as modes:
        if not card.present and not _open_counts:
            modes.enter_context(_CountOperations())
            modes.enter_context(_CountLists())
        _open_counts.append(counts)
        try:
            yield counts
        finally:
            _open_counts.pop()


def record(kind, name):
    for counts in _open_counts:
        getattr(counts, kind)[name] += 1


def record_launch(name, tensors):
    record("operations", name)
    for counts in _open_counts:
        counts.trace.append((name, tuple(tuple(tensor.shape) for tensor in tensors)))


def record_operation(func, args, kwargs):
    if not _open_counts or func.namespace == "profiler":
        return
    name = func.overloadpacket.__name__
    if not (func.is_view or torch.Tag.inplace_view in func.tags or name in NO_KERNEL):
        record_launch(name, tensors_in(*args, *kwargs.values()))
    if _host_waits(func, name, args, kwargs):
        record("reads", "item" if name == "_local_scalar_dense" else name)


def _host_waits(func, name, args, kwargs):
    if name in INDEXING:
        indices = tensors_in(args[1])
        masks = [index for index in indices if index.dtype == torch.bool]
        becomes_masked_fill = name != "index" and len(indices) == 1 and args[2].dim() == 0
        return bool(masks) and not becomes_masked_fill
    if func is torch.ops.aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if name == "_grouped_mm":
        return not _is_one_kernel(*args[:2], args[2] if len(args) > 2 else kwargs.get("offs"))
    return name in READS


def _is_one_kernel(left, right, offsets):
    """Otherwise CUDA's `grouped_mm` copies the offsets to the host and loops over the groups."""
    groups = len(left if offsets is None else offsets)
    strides = [stride * each.itemsize for each in (left, right) for stride in each.stride() if stride != 1]
    return left.dtype == right.dtype == torch.bfloat16 and groups < 1024 and all(size % 16 == 0 for size in strides)


@cache
def _is_composite(func):
    has_kernel = func.has_kernel_for_dispatch_key
    is_built_from_others = func.namespace == "aten" and has_kernel(DispatchKey.CompositeImplicitAutograd)
    return is_built_from_others and not has_kernel(DispatchKey.CPU)


class BasicOperations(TorchDispatchMode):
    """Sees the same operations with and without `inference_mode`, in which torch would not take composites apart."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if _is_composite(func):
                with self:
                    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
            return self.run(func, args, kwargs or {})


class _CountOperations(BasicOperations):
    def run(self, func, args, kwargs):
        record_operation(func, args, kwargs)
        return func(*args, **kwargs)


class _CountLists(TorchFunctionMode):
    """`tolist` and `numpy` read a CPU tensor without any operation."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.numpy):
            record("reads", func.__name__)
        return func(*args, **kwargs or {})
