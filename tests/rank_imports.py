"""What the test ranks' fork server imports once."""

import gc
import importlib

import pytest  # noqa: F401
import torch
import torch._dynamo

from tests.ranks import LATE_MEGATRON_MODULE

# A process that has started CUDA cannot be forked. megatron-core 0.21 starts it on import, and the optional GPU
# libraries that PEFT and transformers look for may.
if not torch.cuda.device_count():
    import peft  # noqa: F401

    import pissa_serve.actors.training.trainer  # noqa: F401

    importlib.import_module(LATE_MEGATRON_MODULE)

gc.freeze()  # or each rank would search all this for garbage, and so copy its pages
