"""Attention for the ends of sequences on a CPU: torch's attention with a mask, a few queries at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pissa_serve.actors.kernels.cpu.sinks import with_sink
from pissa_serve.actors.kernels.cpu_products import for_product
from pissa_serve.actors.kernels.row_groups import RowGroups

BAND_QUERIES = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pieces: RowGroups,
    sequences: RowGroups,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    all_queries, all_keys, all_values = (for_product(each).transpose(0, 1)[None] for each in (query, key, value))
    lengths, outputs = sequences.sizes.tolist(), []
    for queries, keys, values in zip(
        all_queries.split(pieces.sizes.tolist(), 2),
        all_keys.split(lengths, 2),
        all_values.split(lengths, 2),
        strict=True,
    ):
        position, reach = keys.shape[2] - queries.shape[2], window or keys.shape[2]
        for band in queries.split(BAND_QUERIES, 2):
            first, stop = max(0, position - reach + 1), position + band.shape[2]
            seen = torch.ones(band.shape[2], stop - first, dtype=torch.bool)
            seen.tril_(position - first).triu_(position - first - reach + 1)
            mask = torch.zeros(seen.shape, dtype=band.dtype).masked_fill_(~seen, -torch.inf)
            k, v = keys[:, :, first:stop], values[:, :, first:stop]
            if sinks is not None:
                k, v, mask = with_sink(k, v, mask, sinks[None, :, None])
            outputs.append(F.scaled_dot_product_attention(band, k, v, mask, scale=scale, enable_gqa=True))
            position = stop
    return torch.cat(outputs, 2)[0].transpose(0, 1).to(query.dtype)
