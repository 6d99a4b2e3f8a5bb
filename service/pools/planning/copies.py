"""The calls that bring an adapter or a sampler within the ranks' reach. None of them waits for the store."""

from pissa_serve.service.pools.planning.calls import Call, Create, Fetch, Locate
from pissa_serve.service.pools.planning.state import Copy, Pool, Request

MAX_CREATING = 4
"""Each holds its weights in host memory meanwhile."""


def is_usable(pool: Pool, copy: Copy | None) -> bool:
    if copy is None or copy.stage != "ready":
        return False
    return copy.tier == "device" or (pool.can_swap and (copy.tier == "host" or copy.fetched))


def create_call(pool: Pool, name: str, request: Request) -> Call | None:
    """The next call towards a new copy for this request. None: it must wait."""
    if request.start is None:
        return None if request.locating else Locate([request])
    if len(pool.creating) >= MAX_CREATING or not pool.can_swap:
        return None
    return Create([request], name, request.start, frozen=request.kind == "sample")


def fetch_call(copy: Copy) -> Fetch | None:
    return Fetch((), copy) if copy.stage == "ready" and copy.tier == "storage" and not copy.fetched else None
