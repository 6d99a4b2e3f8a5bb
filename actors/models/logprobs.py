"""Log-probabilities from logits that are split over the vocabulary."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def softmax_and_logprobs_(logits: Tensor, targets: Tensor, vocabulary: range, tp: ProcessGroup) -> Tensor:
    """Give each row's log-probability of its target, and overwrite `logits` [rows, vocabulary] with probabilities."""
    peak = logits.amax(1) if len(vocabulary) else logits.new_full((len(logits),), -torch.inf)
    if tp.size() > 1:
        dist.all_reduce(peak, dist.ReduceOp.MAX, tp)
    logits.sub_(peak[:, None])
    sums = logits.new_zeros(2, len(logits))
    if len(vocabulary):
        held, columns = _local_targets(targets, vocabulary)
        sums[0] = logits.gather(1, columns)[:, 0].where(held, 0)
    sums[1] = logits.exp_().sum(1)
    if tp.size() > 1:
        dist.all_reduce(sums, group=tp)
    logits.div_(sums[1, :, None])
    return sums[0] - sums[1].log()


def logit_gradient_(probabilities: Tensor, targets: Tensor, vocabulary: range, slopes: Tensor) -> Tensor:
    """Turn the probabilities into the logits' gradient, given that of each row's log-probability."""
    probabilities.mul_(-slopes[:, None])
    if len(vocabulary):
        held, columns = _local_targets(targets, vocabulary)
        probabilities.scatter_add_(1, columns, slopes.where(held, 0)[:, None])
    return probabilities


def _local_targets(targets: Tensor, vocabulary: range) -> tuple[Tensor, Tensor]:
    """Whether this rank holds each row's target, and its column [rows, 1]: any column, where it does not."""
    columns = targets - vocabulary.start
    nearest = columns.clamp(0, len(vocabulary) - 1)
    return columns == nearest, nearest[:, None]
