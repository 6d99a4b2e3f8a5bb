"""The bytes of each tenant's kept results. They are counted as they come and go, since adding them up is slow."""

from collections import Counter
from collections.abc import Iterable

from sqlalchemy import Connection, text

COUNTED = ("forward", "forward_backward", "train_step", "sample")
"""The kinds of request whose results can be large."""
_ADD = text(
    "INSERT INTO result_sizes (tenant, pool, size) VALUES (:tenant, :pool, :size) "
    "ON CONFLICT (tenant, pool) DO UPDATE SET size = result_sizes.size + excluded.size"
)


def add(connection: Connection, results: Iterable[tuple[str, str, str, int | None]]) -> None:
    """Each is a tenant, a pool, a kind and a size, which is negative for a result that is dropped."""
    sizes = Counter[tuple[str, str]]()
    for tenant, pool, kind, size in results:
        if size and kind in COUNTED:
            sizes[tenant, pool] += size
    # In one order, so that no two transactions wait for each other's rows.
    if rows := [{"tenant": tenant, "pool": pool, "size": size} for (tenant, pool), size in sorted(sizes.items())]:
        connection.execute(_ADD, rows)
