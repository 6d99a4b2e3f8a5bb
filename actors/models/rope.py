"""Rotary position embeddings for arbitrary positions, so that packed and cached sequences need nothing special."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pissa_serve.actors.models.description.mixers import Rotary


@dataclass(frozen=True)
class Rotation:
    """The rotation of each token of a pass: [tokens, 1, rotary features] twice."""

    cos: Tensor
    signed_sin: Tensor

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate the first n features of [tokens, heads, head size]; feature i is paired with feature i + n / 2."""
        features = self.cos.shape[-1]
        if features < heads.shape[-1]:
            turned, rest = heads.split([features, heads.shape[-1] - features], -1)
            return torch.cat((self(turned), rest), -1)
        return heads * self.cos + heads.roll(features // 2, -1) * self.signed_sin


class Rope:
    def __init__(self, rotary: Rotary, device: torch.device) -> None:
        frequencies, self._amplitude = _frequencies(rotary)
        self._frequencies = frequencies.to(device)

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions.float()[:, None, None] * self._frequencies
        cos, sin = ((wave * self._amplitude).to(dtype) for wave in (angles.cos(), angles.sin()))
        return Rotation(torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1))


def _frequencies(rotary: Rotary) -> tuple[Tensor, float]:
    """Every scaling slows each frequency by some share of `factor`; they differ in the shares."""
    rope, size = rotary.settings, rotary.features
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    trained_length, factor = rope["original_max_position_embeddings"], rope["factor"]
    if rope["rope_type"] == "default":
        return plain, 1.0
    if rope["rope_type"] == "linear":
        return plain / factor, 1.0
    if rope["rope_type"] == "llama3":
        turns = trained_length * plain / (2 * math.pi)
        slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        return torch.lerp(plain, plain / factor, slowed.clamp(0, 1)), 1.0
    return torch.lerp(plain, plain / factor, _yarn_shares(rope, size)), _yarn_amplitude(rope, factor)


def _yarn_shares(rope: Mapping[str, Any], size: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return size / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_amplitude(rope: Mapping[str, Any], factor: float) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth))
    return 1 + growth
