"""Where ranks go on a cluster."""

import math
from collections.abc import Iterable

from pissa_serve.clients.schemas.layout import Layout


def group_sizes(layout: Layout) -> tuple[int, ...]:
    """The runs of ranks that exchange within every layer. The last holds whole groups of both TP and EP × ETP."""
    return layout.tp, layout.etp, math.lcm(layout.tp, layout.ep * layout.etp)


def bundle_size(ranks: int, together: Iterable[int], room: Iterable[int]) -> int:
    """How many consecutive ranks to keep on one node: the largest group size at which all ranks still fit.

    Megatron numbers the ranks of a tensor-parallel or expert-parallel group consecutively.
    """
    nodes = list(room)
    fitting = (size for size in together if ranks % size == 0 and sum(n // size for n in nodes) * size >= ranks)
    return max(fitting, default=1)
