"""Start, advance and rearrange the caches that transformers' models make."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils

from pissa_serve.actors.models.transformers.rectangles import Rectangle
from pissa_serve.actors.models.transformers.runner import Runner

_STATES = ("conv_states", "recurrent_states")
_JOINABLE_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
}
"""Those that hold nothing but keys, values and `_STATES`."""


@dataclass
class Past:
    """A cache of several sequences. The shorter ones are padded at their start."""

    argument: str
    """The name under which the model takes it."""
    cache: Any
    lengths: list[int]
    width: int

    @property
    def joinable(self) -> bool:
        plain = type(self.cache) is cache_utils.DynamicCache
        return plain and all(type(layer).__name__ in _JOINABLE_LAYERS for layer in self.cache.layers)

    def rows(self, indices: Sequence[int], device: torch.device) -> "Past":
        """A copy with these sequences, which may repeat."""
        # The selection below makes new keys and values anyway.
        shared = {id(tensor): tensor for layer in self._layers for tensor in _keys_and_values(layer)}
        cache = copy.deepcopy(self.cache, shared)
        cache.reorder_cache(torch.tensor(indices).to(device))
        return Past(self.argument, cache, [self.lengths[index] for index in indices], self.width)

    def sizes(self) -> tuple[int, int]:
        """The bytes of its keys and values for each token, and of everything else for each sequence."""
        layers, sequences = self._layers, len(self.lengths)
        growing = [tensor for layer in layers for tensor in _keys_and_values(layer)]
        states = [state for layer in layers for name in _STATES for state in getattr(layer, name, {}).values()]
        per_token = sum(tensor.nbytes // tensor.shape[-2] for tensor in growing)
        return per_token // sequences, sum(state.nbytes for state in states if state is not None) // sequences

    @property
    def _layers(self) -> Sequence[Any]:
        layers: Sequence[Any] = getattr(self.cache, "self_attention_cache", self.cache).layers
        return layers


def start(runner: Runner, rectangle: Rectangle) -> tuple[Tensor, Past]:
    """The hidden states and the cache of sequences without padding."""
    hidden, output = runner.hidden(rectangle, use_cache=True)
    argument = next((name for name, value in output.items() if isinstance(value, cache_utils.Cache)), None)
    if argument is None:
        raise ValueError("it returns none of transformers' caches")
    sequences, width = rectangle.tokens.shape
    return hidden, Past(argument, output[argument], [width] * sequences, width)


def advance(runner: Runner, past: Past, rectangle: Rectangle) -> Tensor:
    """Add one token to each sequence. Gives [sequences, features]."""
    inputs = {past.argument: past.cache}
    lengths = torch.tensor(past.lengths).to(runner.device)[:, None]
    if min(past.lengths) < past.width and any(map(_keys_and_values, past.cache.layers)):
        inputs["attention_mask"] = (torch.arange(past.width + 1, device=runner.device) >= past.width - lengths).long()
        if "position_ids" in inspect.signature(runner.model.forward).parameters:
            inputs["position_ids"] = lengths
    hidden, _ = runner.hidden(rectangle, use_cache=True, **inputs)
    past.lengths, past.width = [length + 1 for length in past.lengths], past.width + 1
    return hidden[:, -1]


def join(parts: Sequence[Past]) -> Past:
    """One cache as wide as its longest sequence, from joinable ones. The first is used up."""
    lengths = [length for part in parts for length in part.lengths]
    joined, width = parts[0], max(lengths)
    for layers in zip(*(part.cache.layers for part in parts), strict=True):
        _join_layer(layers, width)
    return Past(joined.argument, joined.cache, lengths, width)


def _join_layer(layers: Sequence[Any], width: int) -> None:
    first = layers[0]
    if _keys_and_values(first):
        kept = min(width, first.sliding_window - 1) if first.is_sliding else width
        for name in ("keys", "values"):
            tensors = [getattr(layer, name) for layer in layers]
            # Negative padding cuts off what was padding for all.
            setattr(first, name, torch.cat([F.pad(each, (0, 0, kept - each.shape[-2], 0)) for each in tensors]))
        if first.is_sliding:
            first.cumulative_length = width
    for name in _STATES:
        states = getattr(first, name, {})
        for index in [index for index, state in states.items() if state is not None]:
            states[index] = torch.cat([getattr(layer, name)[index] for layer in layers])
    if hasattr(first, "cumulative_length_linear"):
        first.cumulative_length_linear.fill_(width)


def _keys_and_values(layer: Any) -> list[Tensor]:
    tensors = (getattr(layer, name, None) for name in ("keys", "values"))
    return [tensor for tensor in tensors if tensor is not None and tensor.ndim > 1]
