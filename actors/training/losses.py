"""Each token's loss as a function of its log-probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.clients.schemas.training import Datum, Loss


@dataclass(frozen=True)
class Objective:
    """A loss with its inputs for some sequences laid end to end. All tensors are [tokens]."""

    loss: Loss
    weights: Tensor
    sampled: Tensor
    advantages: Tensor

    @classmethod
    def of(cls, loss: Loss, data: Sequence[Datum], device: torch.device) -> "Objective":
        def column(name: str, default: float) -> Tensor:
            values = [value for d in data for value in getattr(d, name) or [default] * len(d.tokens)]
            return torch.tensor(values, dtype=torch.float32).to(device)

        return cls(loss, column("weights", 1.0), column("logprobs", 0.0), column("advantages", 0.0))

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
