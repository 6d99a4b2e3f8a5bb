"""A loss as a function of its tokens' log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.models.segments import Segments
from pissa_serve.clients.schemas.training import Loss


@dataclass(frozen=True)
class Objective:
    """A loss with its inputs for some sequences laid end to end. All tensors are [tokens]."""

    loss: Loss
    weights: Tensor
    sampled: Tensor
    """The log-probabilities under the sampling policy, or for `dpo` under the reference."""
    advantages: Tensor
    sequences: Segments | None = None
    """Only for a loss that is not a sum over tokens. It cannot be taken for a part of the tokens."""

    @classmethod
    def of(cls, loss: Loss, inputs: Tensor, lengths: Sequence[int]) -> "Objective":
        sequences = Segments.of(np.array(lengths), inputs.device) if loss.name in ("gspo", "dpo") else None
        weights, sampled, advantages = inputs
        return cls(loss, weights, sampled, advantages, sequences)

    @property
    def weight(self) -> float:
        """What the loss is divided by for its mean."""
        if self.loss.name == "dpo" and self.sequences:
            return len(self.sequences.sizes) / 2
        return self.weights.abs().sum(dtype=torch.float64).item()

    def terms(self, logprobs: Tensor) -> Tensor:
        """The loss is their sum. There is one for each token, or in `dpo` for each pair."""
        weights = self.weights
        if self.loss.name == "cross_entropy":
            return -weights * logprobs
        # Masked tokens often carry placeholders, whose ratio could overflow and turn 0 into NaN.
        settings, gain = self.loss.settings, weights * self.advantages
        shift = (logprobs - self.sampled).where(weights != 0, 0)
        if self.loss.name == "dro":
            return weights * 0.5 * settings["beta"] * shift**2 - gain * logprobs
        if self.sequences and self.loss.name == "dpo":
            chosen, rejected = self.sequences.sums(weights * shift).view(-1, 2).unbind(1)
            return -F.logsigmoid(settings["beta"] * (chosen - rejected))
        if self.sequences and self.loss.name == "gspo":
            mean = self.sequences.sums(shift.detach()) / self.sequences.sums((weights != 0).float()).clamp(min=1)
            shift = mean[self.sequences.owners] + (logprobs - logprobs.detach())
        ratio = shift.where(gain != 0, 0).exp()
        if self.loss.name == "importance_sampling":
            return -ratio * gain
        clipped = ratio.clamp(settings["clip_low"], settings["clip_high"])
        if self.loss.name == "cispo":
            return -clipped.detach() * logprobs * gain
        return -weights * torch.minimum(ratio * self.advantages, clipped * self.advantages)

    @torch.enable_grad()
    def slope(self, logprobs: Tensor) -> Tensor:
        """The derivative of the loss by each of these log-probabilities."""
        leaf = logprobs.detach().requires_grad_()
        return torch.autograd.grad(self.terms(leaf).sum(), leaf)[0]

    def within(self, tokens: slice) -> "Objective":
        inputs = {name: getattr(self, name)[tokens] for name in ("weights", "sampled", "advantages")}
        return replace(self, **inputs)


def slopes_of(objectives: Sequence[Objective], tokens: slice, logprobs: Tensor) -> Tensor:
    """The objectives lie end to end, and `tokens` may cut across several."""
    slopes, start = [], 0
    for objective in objectives:
        first, stop = max(tokens.start, start), min(tokens.stop, start + len(objective.weights))
        if first < stop:
            own = objective.within(slice(first - start, stop - start))
            slopes.append(own.slope(logprobs[first - tokens.start : stop - tokens.start]))
        start += len(objective.weights)
    return torch.cat(slopes)
