"""Above autograd: takes `cuda` out of Python's calls to torch, and answers where a tensor lies."""

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.second_device.counting import record
from tests.second_device.memory import is_pinned, on_device, pin, tensors_in
from tests.second_device.operations import python_call

CUDA = torch.device("cuda", 0)
ANSWERS_ON_DEVICE = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}
"""These make their tensor where no dispatch mode sees it. Each with the position of its data."""


class Generator(torch.Generator):
    """The CPU's generator, which remembers whether it was made for the card."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.for_card = _is_card(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return CUDA if self.for_card else torch.device("cpu")


class DeviceCalls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in ANSWERS_ON_DEVICE and on_device(args[0]):
            return ANSWERS_ON_DEVICE[func]
        if func in SPECIAL:
            return SPECIAL[func](*args, **kwargs)
        if func in (Tensor.numpy, Tensor.__array__) and on_device(args[0]) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if func in (Tensor.tolist, Tensor.numpy) and on_device(args[0]):
            record("reads", func.__name__)
            record("to_host", func.__name__)
        return _call(func, args, dict(kwargs))


def _call(func, args, kwargs):
    device = kwargs.get("device")
    if device is None and func in torch.utils._device._device_constructors():
        device = torch.utils._device.CURRENT_DEVICE  # from `with torch.device(...)`
    asks_for_device = None if device is None else _is_card(device)
    has_device_operand = any(map(on_device, tensors_in(*args, *kwargs.values())))
    lands_on_device = has_device_operand if asks_for_device is None else asks_for_device
    if asks_for_device:
        kwargs["device"] = "cpu"
    pinned = kwargs.pop("pin_memory", False)
    if pinned and lands_on_device:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    generator = kwargs.get("generator")
    if generator is not None and getattr(generator, "for_card", False) != lands_on_device:
        raise RuntimeError(f"Expected the generator of {func.__name__} to be for its tensors' device.")
    if func in FROM_DATA:
        result = _from_data(func, args, kwargs, lands_on_device)
    else:
        with python_call(asks_for_device, has_device_operand):
            result = func(*args, **kwargs)
    return pin(result) if pinned else result


def _from_data(func, args, kwargs, lands_on_device):
    data = args[FROM_DATA[func]] if len(args) > FROM_DATA[func] else kwargs["data"]
    if not isinstance(data, Tensor):
        for _ in filter(on_device, tensors_in(data)):
            record("reads", "item")
        lands_on_device = lands_on_device and (func is Tensor.new_tensor or kwargs.get("device") is not None)
    requires_grad = kwargs.pop("requires_grad", False)
    with python_call(None, False):
        result = _move(func(*args, **kwargs), lands_on_device)
    return result.requires_grad_() if requires_grad else result


def _is_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _move(tensor, to_device, dtype=None, copy=False, memory_format=torch.preserve_format):
    from_device = on_device(tensor)
    with python_call(to_device, from_device):
        crosses = from_device != to_device
        moved = tensor.to("cpu", dtype or tensor.dtype, copy=copy or crosses, memory_format=memory_format)
    if crosses and moved.grad_fn is not None:
        moved.grad_fn.register_hook(lambda gradients, _: (_move_back(gradients[0], from_device),))
    return moved


def _move_back(gradient, to_device):
    with torch._C.DisableTorchFunction():
        return None if gradient is None else _move(gradient, to_device)


def _parse_to(*args, **kwargs):
    if args and isinstance(args[0], Tensor) and on_device(args[0]):
        args = (CUDA, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (CUDA, *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs["device"] = CUDA
    return torch._C._nn._parse_to(*args, **kwargs)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, _, memory_format = _parse_to(*args, **kwargs)
    if device is None or device.type == "meta" or tensor.is_meta:
        return tensor.to(*args, copy=copy, **kwargs)
    return _move(tensor, _is_card(device), dtype, copy, memory_format or torch.preserve_format)


def _pin_memory(tensor):
    if on_device(tensor):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else pin(tensor.clone())


SPECIAL = {
    Tensor.to: _to,
    Tensor.cuda: lambda tensor, *args, **kwargs: _move(tensor, True),
    Tensor.cpu: lambda tensor, **kwargs: _move(tensor, False, **kwargs),
    Tensor.type_as: _to,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: is_pinned,
    torch._C._nn._parse_to: _parse_to,
    torch.device: lambda *args, **kwargs: CUDA if args and type(args[0]) is int else torch.device(*args, **kwargs),
}
