"""Each token's loss as a function of its log-probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.clients.schemas.training import Loss


@dataclass(frozen=True)
class Objective:
    """A loss with its inputs for some sequences laid end to end. All tensors are [tokens]."""

    loss: Loss
    weights: Tensor
    sampled: Tensor
    advantages: Tensor

    def per_token(self, logprobs: Tensor, rows: slice = slice(None)) -> Tensor:
        weights = self.weights[rows]
        if self.loss.name == "cross_entropy":
            return -weights * logprobs
        settings, gain, shift = self.loss.settings, weights * self.advantages[rows], logprobs - self.sampled[rows]
        if self.loss.name == "dro":
            return weights * 0.5 * settings["beta"] * shift.where(weights != 0, 0) ** 2 - gain * logprobs
        # Masked tokens often carry placeholders, whose ratio could overflow and turn 0 into NaN.
        ratio = shift.where(gain != 0, 0).exp()
        if self.loss.name == "importance_sampling":
            return -ratio * gain
        clipped = ratio.clamp(settings["clip_low"], settings["clip_high"])
        if self.loss.name == "cispo":
            return -clipped.detach() * logprobs * gain
        return -weights * torch.minimum(ratio * self.advantages[rows], clipped * self.advantages[rows])

    @torch.enable_grad()
    def slope(self, logprobs: Tensor, rows: slice) -> Tensor:
        """The derivative of the loss by each of these log-probabilities."""
        leaf = logprobs.detach().requires_grad_()
        return torch.autograd.grad(self.per_token(leaf, rows).sum(), leaf)[0]


def slopes_of(objectives: Sequence[Objective], rows: slice, logprobs: Tensor) -> Tensor:
    """The objectives lie end to end, and `rows` may cut across several."""
    slopes, start = [], 0
    for objective in objectives:
        first, stop = max(rows.start, start), min(rows.stop, start + len(objective.weights))
        if first < stop:
            slopes.append(
                objective.slope(logprobs[first - rows.start : stop - rows.start], slice(first - start, stop - start))
            )
        start += len(objective.weights)
    return torch.cat(slopes)
