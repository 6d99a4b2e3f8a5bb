"""The output head, a few rows at a time, so that a whole batch's logits never exist."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt
from pissa_serve.actors.models.chunks import GPU_CHUNK_LOGITS, chunk_rows
from pissa_serve.actors.models.logprobs import logit_gradient_, softmax_and_logprobs_
from pissa_serve.actors.models.stage import Stage

Slopes = Callable[[slice, Tensor], Tensor]
"""Given some rows and their log-probabilities, the loss's derivative by each."""


def score_rows(
    stage: Stage, owners: RowGroups, adapt: Adapt | None, hidden: Tensor, targets: Tensor, slopes: Slopes | None = None
) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities of `targets` at the first rows of `hidden`; with `slopes`, the gradient of `hidden` too.

    Every loss is a sum over tokens, so a chunk's gradient is known as soon as its logits are, and none is recomputed.
    """
    logprobs = hidden.new_empty(len(targets), dtype=torch.float32)
    gradient = None if slopes is None else torch.zeros_like(hidden)
    for rows in row_chunks(stage, len(targets)):
        with torch.set_grad_enabled(slopes is not None):
            chunk = hidden[rows].detach().requires_grad_(slopes is not None)
            logits = stage.logits(chunk, owners.within(rows), adapt)
        probabilities = logits.detach()
        logprobs[rows] = softmax_and_logprobs_(probabilities, targets[rows], stage.vocabulary, stage.groups.tp)
        if slopes is not None and gradient is not None:
            d_logits = logit_gradient_(probabilities, targets[rows], stage.vocabulary, slopes(rows, logprobs[rows]))
            gradient[rows] = torch.autograd.grad(logits, chunk, d_logits)[0]
    return logprobs, gradient


def row_chunks(stage: Stage, count: int, choosing: bool = False) -> Iterator[slice]:
    """Choosing tokens needs each row's whole vocabulary, and may sort it in fp64, so on a GPU it takes fewer rows."""
    vocab_size, on_gpu = stage.architecture.vocab_size, stage.groups.device.type == "cuda"
    if on_gpu and choosing:
        size = max(1, GPU_CHUNK_LOGITS // 4 // vocab_size)
    else:
        size = chunk_rows(vocab_size, stage.groups.tp.size(), on_gpu)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
