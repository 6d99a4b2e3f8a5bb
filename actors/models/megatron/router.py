"""Choose each token's experts."""

import torch
from torch import Tensor, nn

from pissa_serve.actors.kernels.cpu_products import frozen_linear
from pissa_serve.actors.models.description.feed_forward import Experts, SigmoidRouting
from pissa_serve.actors.models.megatron.parts import Parts


class Router(nn.Module):
    """There is no auxiliary loss, bias update or token dropping: each would couple the adapters in a pass."""

    def __init__(self, experts: Experts, parts: Parts) -> None:
        super().__init__()
        self._experts, hidden = experts, parts.architecture.decoder.hidden_size
        self.weight = parts.vector("gate.weight", experts.count, hidden, wide=bool(experts.sigmoid))
        self.bias = parts.vector("gate.bias", experts.count) if experts.biases else None
        if experts.sigmoid:
            self.correction = parts.vector("gate.e_score_correction_bias", experts.count, wide=True)

    def forward(self, rows: Tensor, replayed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, both [tokens, k]. Replayed experts still get the router's own weights."""
        experts, logits = self._experts, frozen_linear(rows.to(self.weight.dtype), self.weight, self.bias).float()
        if experts.sigmoid:
            weights, chosen = self._by_sigmoid(logits.sigmoid(), experts.sigmoid, replayed)
        elif experts.renormalize:
            best, chosen = self._best(logits, replayed)
            weights = best.softmax(1)
        else:
            weights, chosen = self._best(logits.softmax(1), replayed)
        return weights.to(rows.dtype), chosen

    def _best(self, scores: Tensor, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
        best, chosen = scores.topk(self._experts.top_k)
        if replayed is None:
            return best, chosen
        chosen = chosen.where(replayed < 0, replayed)
        return scores.gather(1, chosen), chosen

    def _by_sigmoid(self, scores: Tensor, routing: SigmoidRouting, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
        """The correction decides who is chosen, and not how much they weigh."""
        corrected = (scores.detach() + self.correction).unflatten(1, (routing.groups, -1))
        if routing.top_groups < routing.groups:
            merits = corrected.topk(2).values.sum(2)
            barred = torch.full_like(merits, -torch.inf).scatter_(1, merits.topk(routing.top_groups).indices, 0)
            corrected = corrected + barred[:, :, None]
        _, chosen = self._best(corrected.flatten(1), replayed)
        weights = scores.gather(1, chosen)
        if self._experts.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * routing.scale, chosen
