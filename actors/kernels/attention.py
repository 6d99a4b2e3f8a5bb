"""Causal attention over sequences laid end to end, and over a cache in blocks.

Queries are [rows, heads, head size], and keys and values [rows, key-value heads, head size], already rotated. A
`window` is how many positions a token sees, itself included. `sinks` is an fp32 score for each head, which joins the
softmax and has no value. No product ever spans two sequences or trees, so a NaN in one cannot reach another through
a masked score.
"""

from torch import Tensor

from pissa_serve.actors.kernels.branches import Branches
from pissa_serve.actors.kernels.cpu import packed_attention as packed_on_cpu
from pissa_serve.actors.kernels.cpu import paged_attention as paged_on_cpu
from pissa_serve.actors.kernels.pages import Pages
from pissa_serve.actors.kernels.row_groups import RowGroups


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: RowGroups,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
    branches: Branches | None = None,
) -> Tensor:
    """Each group of rows is one sequence, or with `branches` one tree."""
    if not query.is_cuda:
        return packed_on_cpu.attend(query, key, value, sequences, window, scale, sinks, branches)
    from pissa_serve.actors.kernels.gpu import packed_attention as packed_on_gpu

    return packed_on_gpu.attend(query, key, value, sequences, window, scale, sinks, branches)


def attend_paged(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Pages,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each query is the newest token of a sample. `keys` and `values` have a row for each slot of the cache."""
    if not query.is_cuda:
        return paged_on_cpu.attend(query, keys, values, pages, window, scale, sinks)
    from pissa_serve.actors.kernels.gpu import paged_attention as paged_on_gpu

    return paged_on_gpu.attend(query, keys, values, pages, window, scale, sinks)
