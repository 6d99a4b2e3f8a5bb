"""megatron-core's `GPTModel`, built for a frozen base. Importing this package prepares the process for its device."""

import warnings

import torch

from pissa_serve.actors.models.megatron import cpu_shim

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # one notice for each optional GPU library that is absent
    if not torch.cuda.is_available():
        cpu_shim.install()
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401
