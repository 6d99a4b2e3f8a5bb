"""Below autograd: refuses operations that mix the card with the host, and marks their results."""

import threading
from contextlib import contextmanager

import torch

from tests.second_device.counting import ALLOCATIONS, INDEXING, BasicOperations, record, record_operation
from tests.second_device.memory import card, on_device, place_on_device, tensors_in

TAKES_HOST_SCALARS = ("where", "fill", "masked_fill", "index_fill", "index_put", "_index_put", "_foreach", "floor_div")


class _Call(threading.local):
    """Operations only ever see the CPU as their device, so the Python call that issues them leaves word here."""

    asks_for_device = None  # None if the call names no device
    has_device_operand = False


_call = _Call()


@contextmanager
def python_call(asks_for_device, has_device_operand):
    before = _call.asks_for_device, _call.has_device_operand
    _call.asks_for_device, _call.has_device_operand = asks_for_device, has_device_operand
    try:
        yield
    finally:
        _call.asks_for_device, _call.has_device_operand = before


class DeviceOperations(BasicOperations):
    def run(self, func, args, kwargs):
        name = func.overloadpacket.__name__
        if name in ("copy_", "_foreach_copy_"):
            return _copy(func, name, args, kwargs)
        operands = tensors_in(*args, *kwargs.values())
        from_device = any(map(on_device, operands))
        to_device = from_device if operands else _call.has_device_operand
        if _call.asks_for_device is not None and (not operands or "device" in kwargs):
            to_device = _call.asks_for_device
        if name == "_to_copy" and from_device != to_device:
            _record_transfer(name, to_device)
        elif to_device:
            if from_device:
                _check_operands(func, name, args, operands)
            record_operation(func, args, kwargs)
        if name == "_linalg_svd" and from_device:
            kwargs = kwargs | {"driver": None}  # only cuSOLVER has a choice
        result = func(*args, **kwargs)
        if to_device:
            for tensor in tensors_in(result):
                place_on_device(tensor)
            if name in ALLOCATIONS and not card.runs_kernels:
                result.zero_()
        return result


def _copy(func, name, args, kwargs):
    pairs = list(zip(map(on_device, tensors_in(args[0])), map(on_device, tensors_in(args[1])), strict=True))
    for to_device, from_device in pairs:
        if to_device != from_device:
            _record_transfer(name, to_device)
    if (True, True) in pairs:
        record_operation(func, args, kwargs)
    return func(*args, **kwargs)


def _record_transfer(name, to_device):
    record("to_device" if to_device else "to_host", name)
    if not to_device:
        record("reads", name)


def _check_operands(func, name, args, operands):
    hosted = [tensor for tensor in operands if not on_device(tensor)]
    if hosted and name in INDEXING and on_device(args[0]):
        indices = [index for index in tensors_in(args[1]) if not on_device(index)]
        for _ in indices:
            _record_transfer(name, to_device=True)
        hosted = [tensor for tensor in hosted if not any(tensor is index for index in indices)]
    if hosted and (torch.Tag.pointwise in func.tags or name.startswith(TAKES_HOST_SCALARS)):
        written = tensors_in(args[0]) if name.endswith("_") else []
        hosted = [tensor for tensor in hosted if tensor.dim() or any(tensor is target for target in written)]
    if hosted:
        places = ", ".join(f"{list(each.shape)} on {'cuda' if on_device(each) else 'cpu'}" for each in operands)
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {places}.")
