"""Causal attention for the last tokens of sequences whose earlier keys and values are known. Forward only."""

from torch import Tensor

from pissa_serve.actors.kernels.cpu import continued_attention as on_cpu
from pissa_serve.actors.kernels.row_groups import RowGroups


def attend_continued(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pieces: RowGroups,
    sequences: RowGroups,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """`sequences` groups the keys and values. `pieces` groups the queries, each the end of its sequence.

    The rest is as in `attend_packed`.
    """
    if not query.is_cuda:
        return on_cpu.attend(query, key, value, pieces, sequences, window, scale, sinks)
    from pissa_serve.actors.kernels.gpu import continued_attention as on_gpu

    return on_gpu.attend(query, key, value, pieces, sequences, window, scale, sinks)
