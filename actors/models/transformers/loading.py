"""Let transformers load a model from any source, straight onto its device."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.transformers.classes import causal_class
from pissa_serve.clients.errors import ModelError


@dataclass(frozen=True)
class _Unread:
    """Stands for a tensor as safetensors' slices do, so that the host never holds the whole checkpoint."""

    weights: TensorReader
    name: str
    turn: threading.Lock
    """transformers reads from several threads, and a reader is for one."""

    def __getitem__(self, _everything: Any) -> Tensor:
        with self.turn:
            return self.weights.read(self.name)


def load_model(config: Mapping[str, Any], weights: TensorReader, dtype: torch.dtype, device: torch.device) -> Any:
    """Frozen, and with dropout off."""
    model_class, parsed = causal_class(config)
    # transformers' default attention would skip the cap that the model was trained with.
    capped = getattr(parsed.get_text_config(decoder=True), "attn_logit_softcapping", None)
    turn = threading.Lock()
    model, report = model_class.from_pretrained(
        None,
        config=parsed,
        state_dict={name: _Unread(weights, name, turn) for name in weights.entries},
        dtype=dtype,
        device_map=device,
        attn_implementation="eager" if capped else None,
        experts_implementation="eager",  # only the trials run it, as the plainest thing to compare with
        use_kernels=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ModelError(f"The checkpoint lacks the tensor {min(report['missing_keys'])}.")
    return model.eval().requires_grad_(False)
