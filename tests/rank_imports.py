"""What the test ranks' fork server imports once."""

import gc
import importlib

import pytest  # noqa: F401
import torch
import torch._dynamo

# A process that has started CUDA cannot be forked. megatron-core 0.21 starts it on import, and the optional GPU
# libraries that PEFT and transformers look for may.
if not torch.cuda.device_count():
    import peft  # noqa: F401

    import pissa_serve.actors.training.trainer  # noqa: F401

    # megatron-core 0.21 imports this as each rank builds its model, which takes three times as long as most tests.
    importlib.import_module("megatron.core.models.gpt.experimental_attention_variant_module_specs")

gc.freeze()  # or each rank would search all this for garbage, and so copy its pages
