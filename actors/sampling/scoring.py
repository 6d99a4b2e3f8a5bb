"""Tokens with their log-probabilities and likeliest alternatives, as rows of numbers that ranks can share."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from pissa_serve.actors.distributed.shares import join_shares
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt
from pissa_serve.actors.models.head import Targets, row_chunks, score_targets
from pissa_serve.actors.models.segments import Segments
from pissa_serve.actors.models.stage import Stage
from pissa_serve.clients.schemas.sampling import Likeliest

Pick = Callable[[Tensor, slice], Tensor]
"""Given some rows' logits and which rows they are, a token for each."""
_LEAST = torch.finfo(torch.float32).min
"""Stands for the log-probability of a token that the model rules out. JSON has no infinity."""


def row_size(alternatives: int) -> int:
    return 2 + 2 * alternatives


def score_picks(
    stage: Stage, hidden: Tensor, owners: RowGroups, adapt: Adapt | None, pick: Pick, alternatives: int
) -> Tensor:
    """fp64 rows, end to end: the token, its log-probability, the likeliest tokens, and their log-probabilities.

    A token that is among the likeliest has the same bits in both places: harnesses compare them to see if it is greedy.
    """
    scored = []
    for rows in row_chunks(stage, len(hidden), choosing=True):
        logits = stage.logits(hidden[rows], owners.within(rows), adapt)
        logits = join_shares(logits, stage.architecture.vocab_size, stage.groups.tp, 1)
        tokens, total = pick(logits, rows)[:, None], logits.logsumexp(1, keepdim=True)
        columns = [tokens, logits.gather(1, tokens) - total]
        if alternatives:
            best, likeliest = logits.topk(alternatives)
            columns += [likeliest, (best - total).clamp_(min=_LEAST)]
        scored.append(torch.cat([column.double() for column in columns], 1))
    return torch.cat(scored).flatten()


def score_chosen(
    stage: Stage, hidden: Tensor, owners: RowGroups, adapt: Adapt | None, tokens: Sequence[Sequence[int]]
) -> Tensor:
    """fp64, end to end: the log-probabilities of each row's tokens, which differ from one another."""
    device = stage.groups.device
    ids = torch.tensor([token for row in tokens for token in row]).to(device)
    by_row = Segments.of(np.array([len(row) for row in tokens]), device)
    return score_targets(stage, owners, adapt, hidden, Targets(ids, by_row))[0].clamp(min=_LEAST).double()


def read_row(values: Iterator[float], alternatives: int, wanted: int) -> tuple[int, float, Likeliest]:
    """The next row, with only as many of its alternatives as its own request wants."""
    token, logprob = int(next(values)), next(values)
    if not alternatives:
        return token, logprob, []
    rest: Sequence[float] = list(islice(values, 2 * alternatives))
    return token, logprob, list(zip(map(int, rest[:wanted]), rest[alternatives:], strict=False))
