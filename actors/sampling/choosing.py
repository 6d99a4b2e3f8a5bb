"""Choose the next token from a row of logits."""

import random

import torch
from torch import Tensor

from pissa_serve.clients.schemas.sampling import SampleRequest


def draw(seed: int, sample: int, position: int) -> float:
    """A uniform number that depends on nothing else, so that neither batching nor the layout changes a sample."""
    return random.Random(f"{seed}/{sample}/{position}").random()


def choose_tokens(logits: Tensor, request: SampleRequest, draws: Tensor) -> Tensor:
    """For each row of `logits` [rows, vocabulary], the token at which the cumulative distribution passes its draw."""
    if request.temperature == 0:
        return logits.argmax(1)
    order = None
    if request.top_k is not None or request.top_p < 1:
        logits, order = logits.topk(min(request.top_k or logits.shape[1], logits.shape[1]))
    cumulative = ((logits - logits.amax(1, keepdim=True)).double() / request.temperature).exp_().cumsum_(1)
    mass = cumulative[:, -1:]
    if request.top_p < 1:  # the shortest run of the likeliest tokens that holds top_p
        mass = cumulative.gather(
            1, torch.searchsorted(cumulative, mass * request.top_p).clamp_(max=logits.shape[1] - 1)
        )
    chosen = torch.searchsorted(cumulative, draws[:, None] * mass, right=True).clamp_(max=logits.shape[1] - 1)
    return (chosen if order is None else order.gather(1, chosen))[:, 0]
