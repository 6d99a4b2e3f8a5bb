"""Choose each row's next token on the device, whatever mix of settings the rows have."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.clients.schemas.sampling import SampleRequest


def draw(seed: int, sample: int, position: int) -> float:
    """A uniform number that depends on nothing else, so that neither batching nor the layout changes a sample."""
    return random.Random(f"{seed}/{sample}/{position}").random()


@dataclass(frozen=True)
class Choices:
    """How each row chooses. The host knows which kinds there are, so it launches only what some row needs."""

    columns: Tensor
    """fp64 [rows, 5]: the draw, temperature, top-k, top-p, and 1 where either of those two applies."""
    greedy: bool
    unfiltered: bool
    widest: int
    """The most candidates that a row with top-k or top-p considers. 0 if there is no such row."""

    @classmethod
    def of(cls, rows: Sequence[tuple[SampleRequest, float]], vocab_size: int, device: torch.device) -> "Choices":
        """From each row's request and draw."""
        columns = [
            (drawn, r.temperature, min(r.top_k or vocab_size, vocab_size), r.top_p, r.top_k is not None or r.top_p < 1)
            for r, drawn in rows
        ]
        drawing = [(top_k, filtered) for _, temperature, top_k, _, filtered in columns if temperature]
        return cls(
            torch.tensor(columns, dtype=torch.float64).to(device),
            greedy=len(drawing) < len(columns),
            unfiltered=not all(filtered for _, filtered in drawing),
            widest=max((top_k for top_k, filtered in drawing if filtered), default=0),
        )

    def choose(self, logits: Tensor, rows: slice) -> Tensor:
        """For `logits` [rows, vocabulary], the tokens at which the cumulative distributions pass the draws."""
        draws, temperature, top_k, top_p, filtered = self.columns[rows].split(1, 1)
        tokens = None
        if self.unfiltered:
            cumulative = _cumulative(logits, temperature)
            tokens = _passing(cumulative, draws * cumulative[:, -1:])
        if self.widest:
            best, order = logits.topk(self.widest)
            cumulative = _cumulative(best, temperature)
            last = top_k.long().clamp_(max=self.widest) - 1
            # The shortest run of the likeliest tokens that holds top_p of the top k.
            last = torch.searchsorted(cumulative, cumulative.gather(1, last) * top_p).minimum(last)
            among_best = order.gather(1, _passing(cumulative, draws * cumulative.gather(1, last)).minimum(last))
            tokens = among_best if tokens is None else among_best.where(filtered > 0, tokens)
        if self.greedy or tokens is None:
            likeliest = logits.argmax(1, keepdim=True)
            tokens = likeliest if tokens is None else likeliest.where(temperature == 0, tokens)
        return tokens[:, 0]


def _cumulative(logits: Tensor, temperature: Tensor) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)).double().div_(temperature).exp_().cumsum_(1)


def _passing(cumulative: Tensor, levels: Tensor) -> Tensor:
    return torch.searchsorted(cumulative, levels, right=True).clamp_(max=cumulative.shape[1] - 1)
