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
    rows, columns = local_targets(targets, vocabulary)
    sums = logits.new_zeros(2, len(logits))
    sums[0, rows] = logits[rows, columns]
    sums[1] = logits.exp_().sum(1)
    if tp.size() > 1:
        dist.all_reduce(sums, group=tp)
    logits.div_(sums[1, :, None])
    return sums[0] - sums[1].log()


def local_targets(targets: Tensor, vocabulary: range) -> tuple[Tensor, Tensor]:
    """The rows whose target this rank holds, and those targets' columns."""
    rows = ((targets >= vocabulary.start) & (targets < vocabulary.stop)).nonzero().flatten()
    return rows, targets[rows] - vocabulary.start
