"""What `torch.cuda` answers on the simulated card."""

from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from tests.second_device.counting import record
from tests.second_device.memory import card

NAME = "NVIDIA H100 80GB HBM3"


class Stream:
    """Stands in for streams and events. Everything issued has already finished."""

    def __init__(self, *args, **kwargs):
        pass

    def _nothing(self, *args):
        pass

    wait = wait_stream = wait_event = record = synchronize = _nothing

    def record_event(self, event=None):
        return self

    def query(self):
        return True


def pretend_cuda():
    """Returns a context whose exit brings the real answers back. Random numbers come from the CPU's generator."""
    constants = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": NAME,
        "get_device_capability": (9, 0),
        "current_stream": Stream(),
        "default_stream": Stream(),
        "stream": nullcontext(),
        "device": nullcontext(),
        **dict.fromkeys(["init", "_lazy_init", "set_device", "set_stream", "empty_cache"]),
    }
    generator = torch.default_generator
    random = {
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }
    answers = {name: lambda *_, value=value, **__: value for name, value in constants.items()} | random
    answers |= {
        "Stream": Stream,
        "Event": Stream,
        "default_generators": (generator,),
        "_lazy_call": lambda call, **_: call(),
        "synchronize": lambda device=None: record("reads", "synchronize"),
        "get_device_properties": _properties,
        "mem_get_info": lambda device=None: (card.total_bytes - card.allocated_bytes, card.total_bytes),
        "memory_allocated": lambda device=None: card.allocated_bytes,
        "memory_reserved": lambda device=None: card.allocated_bytes,
        "max_memory_allocated": lambda device=None: card.peak_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(card, "peak_bytes", card.allocated_bytes),
    }
    patches = ExitStack()
    patches.enter_context(mock.patch.multiple(torch.cuda, **answers))
    patches.enter_context(mock.patch.multiple(torch.cuda.random, **random))
    return patches


def _properties(device=None):
    return SimpleNamespace(name=NAME, major=9, minor=0, total_memory=card.total_bytes, multi_processor_count=132)
