"""The top triplets of row-sharded matrices."""

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.svd.triplets import Triplets


def top_triplets(
    shards: Tensor,
    rank: int,
    *,
    group: dist.ProcessGroup | None = None,
    seed: int = 0,
    device: torch.device | None = None,
) -> Triplets:
    """Solve a batch [batch, m_local, n] of this rank's rows."""
    parts = []
    for shard in shards:
        w = shard.double()
        gram = w.T @ w
        if group is not None:
            dist.all_reduce(gram, group=group)
        values, vectors = torch.linalg.eigh(gram)
        s, v = values.flip(0)[:rank].clamp_min(0).sqrt(), vectors.flip(1)[:, :rank]
        v = v * v.gather(0, v.abs().argmax(0, keepdim=True)).sign()
        u = w @ v / s.clamp_min(1e-150)
        error = ((gram @ v) / s.clamp_min(1e-150) - v * s).norm(dim=0).max() / s[0].clamp_min(1e-150)
        parts.append((u, s, v, (s.square().sum() / gram.trace()).nan_to_num(1), error))
    u, s, v, energy, error = (torch.stack(part).float() for part in zip(*parts, strict=True))
    return Triplets(u, s, v, energy, error, ("gram",) * len(shards))
