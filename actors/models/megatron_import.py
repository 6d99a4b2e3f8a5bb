"""Import this before anything from Megatron: it prepares the process for its device."""

import warnings

import torch

from pissa_serve.actors.models import cpu_shim

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # one notice for each optional GPU library that is absent
    if not torch.cuda.is_available():
        cpu_shim.install()
    import megatron.core.models.gpt.gpt_layer_specs
    from megatron.core.extensions.transformer_engine import HAVE_TE

USE_TRANSFORMER_ENGINE: bool = HAVE_TE and torch.cuda.is_available()
MEGATRON_VERSION = tuple(int(part) for part in megatron.core.__version__.split(".")[:2])
