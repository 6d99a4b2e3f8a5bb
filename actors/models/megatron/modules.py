"""The modules that we hand to Megatron through its layer spec."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn

from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.decoder_config import DecoderConfig
from pissa_serve.actors.models.rope import Rotation


@dataclass(frozen=True)
class PassContext:
    """Travels through Megatron's layers in the place of the attention mask."""

    config: DecoderConfig
    batch: Batch
    rotation: Rotation


class RMSNorm(nn.Module):
    """Megatron's torch norm refuses sequence parallelism. This one rounds where transformers does."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden.float(), self.weight.shape, eps=self.eps).to(hidden.dtype) * self.weight


class CoreAttention(nn.Module):
    """Rotates queries and keys, and leaves the rest to the batch, which knows its sequences."""

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.layer = layer_number - 1

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: PassContext, **_: Any) -> Tensor:
        config, rotate = attention_mask.config, attention_mask.rotation
        attended = attention_mask.batch.attention(
            rotate(query.squeeze(1)),
            rotate(key.squeeze(1)),
            value.squeeze(1),
            self.layer,
            config.window(self.layer),
            config.multipliers.attention,
        )
        return attended.reshape(len(attended), 1, -1)


class StackedSelfAttention(SelfAttention):  # type: ignore[misc]
    """Keeps a rank's queries, keys and values one after the other, where Megatron interleaves them by head group.

    Each projection's adapter then adds to consecutive columns.
    """

    def get_query_key_value_tensors(self, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
        stacked, _bias = self.linear_qkv(hidden_states)
        heads, kv_heads = self.num_attention_heads_per_partition, self.num_query_groups_per_partition
        query, key, value = stacked.unflatten(-1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], 2)
        if self.config.qk_layernorm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return query, key, value


def residual_add(multiplier: float) -> Callable[..., Any]:
    """In place of Megatron's bias-dropout-add: no dropout, and a family's factor on the branch."""

    def add(branch_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, _dropout: float) -> Tensor:
        branch, bias = branch_and_bias
        return torch.add(residual, branch if bias is None else branch + bias, alpha=multiplier)

    return lambda _training, _fused: add
