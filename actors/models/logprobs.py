"""Log-probabilities from logits that are split over the vocabulary."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def softmax_and_logprobs_(
    logits: Tensor, targets: Tensor, vocabulary: range, tp: ProcessGroup, rows: Tensor | None = None
) -> Tensor:
    """Give each target's log-probability, and overwrite `logits` [rows, vocabulary] with probabilities.

    `rows` says where each target is. By default there is one in each row.
    """
    peak = logits.amax(1) if len(vocabulary) else logits.new_full((len(logits),), -torch.inf)
    if tp.size() > 1:
        dist.all_reduce(peak, dist.ReduceOp.MAX, tp)
    logits.sub_(peak[:, None])
    sums = logits.new_zeros(len(targets) + len(logits))
    picked, totals = sums.split([len(targets), len(logits)])
    if len(vocabulary):
        held, columns = _local_targets(targets, vocabulary)
        found = logits.gather(1, columns[:, None])[:, 0] if rows is None else logits[rows, columns]
        picked.copy_(found.where(held, 0))
    totals.copy_(logits.exp_().sum(1))
    if tp.size() > 1:
        dist.all_reduce(sums, group=tp)
    logits.div_(totals[:, None])
    logprobs: Tensor = picked - (totals if rows is None else totals[rows]).log()
    return logprobs


def add_at_targets_(matrix: Tensor, targets: Tensor, vocabulary: range, values: Tensor, rows: Tensor | None) -> None:
    """Add each value in its target's place, if this rank holds that. All else that meets in one place is zero."""
    if not len(vocabulary):
        return
    held, columns = _local_targets(targets, vocabulary)
    if rows is None:
        matrix.scatter_add_(1, columns[:, None], values.where(held, 0)[:, None])
    else:
        matrix.index_put_((rows, columns), values.where(held, 0), accumulate=True)


def _local_targets(targets: Tensor, vocabulary: range) -> tuple[Tensor, Tensor]:
    """Whether this rank holds each target, and its column: any column, where it does not."""
    columns = targets - vocabulary.start
    nearest = columns.clamp(0, len(vocabulary) - 1)
    return columns == nearest, nearest
