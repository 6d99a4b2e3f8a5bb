"""Turns a rank process into one with a card. The fork server imports this once; no other process may."""

import gc
import importlib
import threading

import peft  # noqa: F401
import torch
import torch._dynamo  # torch's own lazily imported modules must see the real torch.cuda
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from tests.ranks import LATE_MEGATRON_MODULE
from tests.second_device.calls import DeviceCalls, Generator
from tests.second_device.counting import record_launch
from tests.second_device.cuda import pretend_cuda
from tests.second_device.memory import card, on_device, tensors_in
from tests.second_device.operations import DeviceOperations, python_call

with pretend_cuda():
    importlib.import_module("pissa_serve.actors.training.trainer")
    importlib.import_module(LATE_MEGATRON_MODULE)
gc.freeze()  # as in the usual ranks' server


def plug_in():
    """Lasts until the process ends. `torch.distributed` is already up, over gloo."""
    card.present = True
    pretend_cuda()
    torch.Generator = Generator
    torch.Tensor.record_stream = lambda tensor, stream: None
    _wrap(threading.Thread, "start", _start_thread)
    _wrap(torch.autograd, "_engine_run_backward", _run_backward)
    _wrap(InterpretedFunction, "run", _launch)
    _wrap(dist, "all_gather", _all_gather)
    dist.get_backend = lambda group=None: "cpu:gloo,cuda:nccl"
    _enter_modes()


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _enter_modes():
    DeviceOperations().__enter__()
    DeviceCalls().__enter__()


def _start_thread(start, thread):
    """Modes belong to a thread."""
    run = thread.run

    def run_with_card():
        with DeviceOperations(), DeviceCalls():
            run()

    thread.run = run_with_card
    start(thread)


def _run_backward(run, outputs, *args, **kwargs):
    """A function mode is off inside the calls that it handles, and `backward` is one of them."""
    with python_call(None, any(map(on_device, tensors_in(outputs)))), DeviceCalls():
        return run(outputs, *args, **kwargs)


def _launch(run, kernel, *args, **kwargs):
    """Triton's interpreter is right in fp32 and fp16. Its arithmetic in bf16 is garbage."""
    tensors = tensors_in(*args, *kwargs.values())
    if not all(map(on_device, tensors)):
        raise ValueError(f"A pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
    record_launch(f"triton:{kernel.__name__}", tensors)
    if card.runs_kernels:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            run(kernel, *args, **kwargs)


def _all_gather(all_gather, pieces, own, group=None, **kwargs):
    """NCCL takes pieces of different sizes, and gloo does not."""
    if all(piece.shape == own.shape for piece in pieces):
        return all_gather(pieces, own, group=group, **kwargs)
    pieces[dist.get_rank(group)].copy_(own)
    for index, piece in enumerate(pieces):
        dist.broadcast(piece, group=group, group_src=index)
    return None
