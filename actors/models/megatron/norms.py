"""RMS norms. Megatron's torch norm refuses sequence parallelism, and these round where transformers does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """It has the arguments of Megatron's norms, so that Transformer Engine's can take its place."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.zero_centred = eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight + 1 if self.zero_centred else self.weight
        return F.rms_norm(hidden.float(), weight.shape, eps=self.eps).to(hidden.dtype) * weight


class WideRMSNorm(RMSNorm):
    """Multiplies by its weight in fp32."""

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight.float() + 1 if self.zero_centred else self.weight.float()
        return F.rms_norm(hidden.float(), weight.shape, weight, self.eps).to(hidden.dtype)
