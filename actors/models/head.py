"""The output head, a few rows at a time, so that a whole batch's logits never exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt
from pissa_serve.actors.models.chunks import GPU_CHUNK_LOGITS, chunk_rows
from pissa_serve.actors.models.logprobs import add_at_targets_, softmax_and_logprobs_
from pissa_serve.actors.models.segments import Segments
from pissa_serve.actors.models.stage import Stage

Slopes = Callable[[slice, Tensor], Tensor]
"""Given some targets and their log-probabilities, the loss's derivative by each."""


@dataclass(frozen=True)
class Targets:
    """The tokens to score at the first rows of a batch."""

    ids: Tensor
    by_row: Segments | None = None
    """Each row's, which differ from one another. None: there is one for each row."""


def score_rows(
    stage: Stage, owners: RowGroups, adapt: Adapt | None, hidden: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`score_targets`, with one for each row and no gradient."""
    return score_targets(stage, owners, adapt, hidden, Targets(targets))


def score_targets(
    stage: Stage, owners: RowGroups, adapt: Adapt | None, hidden: Tensor, targets: Targets, slopes: Slopes | None = None
) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities of `targets`; with `slopes`, the gradient of `hidden` too.

    A chunk's gradient is taken as soon as its logits are known, so none is recomputed.
    """
    logprobs, by_row = hidden.new_empty(len(targets.ids), dtype=torch.float32), targets.by_row
    gradient = None if slopes is None else torch.zeros_like(hidden)
    for rows in row_chunks(stage, len(by_row.sizes if by_row else targets.ids)):
        with torch.set_grad_enabled(slopes is not None):
            chunk = hidden[rows].detach().requires_grad_(slopes is not None)
            logits = stage.logits(chunk, owners.within(rows), adapt)
        own, at = (by_row.items(rows), by_row.owners_within(rows)) if by_row else (rows, None)
        probabilities, ids = logits.detach(), targets.ids[own]
        logprobs[own] = softmax_and_logprobs_(probabilities, ids, stage.vocabulary, stage.groups.tp, at)
        if slopes is not None and gradient is not None:
            each = slopes(own, logprobs[own])
            probabilities.mul_(-(by_row.sums(each, rows) if by_row else each)[:, None])
            add_at_targets_(probabilities, ids, stage.vocabulary, each, at)
            gradient[rows] = torch.autograd.grad(logits, chunk, probabilities)[0]
    return logprobs, gradient


def row_chunks(stage: Stage, count: int, choosing: bool = False) -> Iterator[slice]:
    """Choosing tokens needs each row's whole vocabulary, and may sort it in fp64, so on a GPU it takes fewer rows."""
    vocab_size, on_gpu = stage.architecture.vocab_size, stage.groups.device.type == "cuda"
    if on_gpu and choosing:
        size = max(1, GPU_CHUNK_LOGITS // 4 // vocab_size)
    else:
        size = chunk_rows(vocab_size, stage.groups.tp.size(), on_gpu)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
