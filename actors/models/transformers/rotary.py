"""Rotary frequencies that depend on a sequence's length.

transformers chooses them by the longest sequence of a batch, and may keep them for later batches.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor


class LengthScaling:
    def __init__(self, model: Any) -> None:
        self._switches: set[int] = set()
        """Lengths above which a second set of frequencies is used."""
        self._stretches: set[int] = set()
        """Lengths above which each length has its own."""
        for module in model.modules():
            kinds = getattr(module, "rope_type", None) or {}
            for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
                if "dynamic" in kind:
                    self._stretches.add(module.original_max_seq_len)
                    module.register_forward_pre_hook(functools.partial(_forget, dict(module.named_buffers())))
                elif kind == "longrope":
                    parameters = module.config.rope_parameters
                    self._switches.add(parameters.get(layer_type, parameters)["original_max_position_embeddings"])

    def of(self, length: int) -> int:
        """Equal for lengths that have the same frequencies. Only those can share a batch or a cache."""
        if any(length > limit for limit in self._stretches):
            return length
        return max((limit for limit in self._switches if length > limit), default=0)


def _forget(first_buffers: Mapping[str, Tensor], module: Any, _args: Any) -> None:
    for name, buffer in first_buffers.items():
        setattr(module, name, buffer)
    for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
        setattr(module, name, module.original_max_seq_len)
