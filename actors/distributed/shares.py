"""Puts together a tensor that a group of ranks holds in shares."""

import torch
import torch.distributed as dist
from torch import Tensor


def join_shares(own: Tensor, total: int, group: dist.ProcessGroup, dim: int) -> Tensor:
    """Collective. Shares are equally long along `dim`, but for the last ones, which may be shorter."""
    if group.size() == 1:
        return own
    padded = own.new_zeros(*own.shape[:dim], -(-total // group.size()), *own.shape[dim + 1 :])
    padded.narrow(dim, 0, own.shape[dim]).copy_(own)
    pieces = [torch.empty_like(padded) for _ in range(group.size())]
    dist.all_gather(pieces, padded, group=group)
    return torch.cat(pieces, dim).narrow(dim, 0, total)
