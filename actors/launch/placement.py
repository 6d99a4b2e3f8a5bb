"""Where ranks go on a cluster."""

from collections.abc import Iterable


def bundle_size(ranks: int, together: Iterable[int], room: Iterable[int]) -> int:
    """How many consecutive ranks to keep on one node: the largest group size at which all ranks still fit.

    Megatron numbers the ranks of a tensor-parallel group consecutively, and they exchange the most.
    """
    nodes = list(room)
    fitting = (size for size in together if ranks % size == 0 and sum(n // size for n in nodes) * size >= ranks)
    return max(fitting, default=1)
