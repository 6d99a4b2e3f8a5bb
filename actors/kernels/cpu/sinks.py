"""An attention sink, in the terms of torch's attention."""

import torch
import torch.nn.functional as F
from torch import Tensor


def with_sink(key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One more key and value of zeros, whose score comes from the mask alone.

    `mask` is added to the scores [batch, heads, queries, keys], and `sinks` has their first three axes. Both broadcast.
    """
    shape = torch.broadcast_shapes(mask.shape[:-1], sinks.shape)
    scores = torch.cat((mask.expand(*shape, -1), sinks.to(mask.dtype).expand(shape)[..., None]), -1)
    return F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1)), scores
