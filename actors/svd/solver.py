"""The top triplets of row-sharded matrices: the cheapest method first, then surer ones until the check passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.svd.exchange import AttemptFailedError, Exchange
from pissa_serve.actors.svd.extraction import extract
from pissa_serve.actors.svd.precision import exact_products
from pissa_serve.actors.svd.rows import Rows
from pissa_serve.actors.svd.sizing import choose_route
from pissa_serve.actors.svd.subspaces import full_subspace, gram_subspace, krylov_subspace
from pissa_serve.actors.svd.triplets import Triplets
from pissa_serve.clients.errors import InvalidRequestError, RankError

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
CPU_BATCH_ELEMENTS = 1 << 16
GPU_BATCH_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class _Method:
    name: str
    subspace: Callable[[Rows, int, int], Tensor | None]
    dtype: torch.dtype


_FULL = _Method("full", full_subspace, torch.float64)
_METHODS = {
    name: (_Method(name, subspace, torch.float32), _Method(f"{name}64", subspace, torch.float64), _FULL)
    for name, subspace in [("gram", gram_subspace), ("krylov", krylov_subspace)]
}


@dataclass(frozen=True)
class _Solver:
    exchange: Exchange
    heights: list[int]
    rank: int
    seed: int
    device: torch.device
    redoing: bool = False

    def solve(self, shards: Tensor, methods: tuple[_Method, ...]) -> list[Triplets]:
        if not methods:
            raise RankError("Even a full SVD in fp64 left a residual above the tolerance.")
        try:
            results = self.exchange.attempt(lambda: self._attempt(shards, methods[0]))
        except AttemptFailedError as error:
            if self.redoing and len(methods) == 1:
                raise RankError(f"The decomposition failed on the CPU too ({error}).") from error
            logger.warning("The solver failed on %s and tries again on the CPU (%s).", self.device, error)
        else:
            return [result or self.solve(shards[i : i + 1], methods[1:])[0] for i, result in enumerate(results)]
        # Outside the handler, so that the failed attempt's tensors are freed first.
        on_cpu, remaining = replace(self, device=CPU, redoing=True), methods[1:] if self.redoing else methods
        return [on_cpu.solve(shard, remaining)[0] for shard in shards.split(1)]

    def _attempt(self, shards: Tensor, method: _Method) -> list[Triplets | None]:
        rows = Rows(shards, self.heights, self.exchange, self.device, method.dtype)
        subspace = method.subspace(rows, self.rank, self.seed)
        if subspace is None:
            return [None] * len(shards)
        return extract(rows, subspace, method.name + ("+cpu" if self.redoing else ""))


def top_triplets(
    shards: Tensor,
    rank: int,
    *,
    group: dist.ProcessGroup | None = None,
    seed: int = 0,
    device: torch.device | None = None,
) -> Triplets:
    """Find the top `rank` singular triplets of each m×n matrix of a batch, where m ≥ n.

    `shards` [batch, m_local, n] holds this rank's consecutive rows, which must be finite and are left unchanged.
    Every rank of `group` calls this together. `device` is where to compute, by default where the shards are.
    """
    device = shards.device if device is None else device
    exchange = Exchange(group, device)
    heights, on_gpus = _survey(shards, rank, device, exchange)
    batch, height, n = shards.shape
    route = choose_route(n, rank)
    elements = GPU_BATCH_ELEMENTS if on_gpus else CPU_BATCH_ELEMENTS
    together = max(1, elements // (max(*heights, n) * n)) if route == "gram" else 1
    solver = _Solver(exchange, heights, rank, seed % 2**63, device)

    shapes = (height, rank), (rank,), (n, rank), (), ()
    u, s, v, energy, error = (torch.empty(batch, *shape, dtype=torch.float32) for shape in shapes)
    routes: list[str] = []
    with torch.inference_mode(), exact_products(device):
        for start in range(0, batch, together):
            for i, one in enumerate(solver.solve(shards[start : start + together], _METHODS[route]), start):
                u[i], s[i], v[i], energy[i], error[i] = one.u[0], one.s[0], one.v[0], one.energy[0], one.error[0]
                routes += one.routes
    if not s.isfinite().all():
        raise InvalidRequestError("A matrix's largest singular value is beyond the range of float32.")
    return Triplets(u, s, v, energy, error, tuple(routes))


def _survey(shards: Tensor, rank: int, device: torch.device, exchange: Exchange) -> tuple[list[int], bool]:
    """Return every rank's number of rows and whether all have GPUs. A bad request is refused on all ranks alike."""
    batch, height, n = shards.shape if shards.dim() == 3 and shards.is_floating_point() else (-1, -1, -1)
    table = exchange.gather(torch.tensor([batch, n, rank, height, device.type != "cpu"]))
    if (table[:, 0] < 0).any():
        raise InvalidRequestError("The shards must be a floating-point tensor shaped [batch, rows, columns].")
    if (table[:, :3] != table[0, :3]).any():
        raise InvalidRequestError(f"The ranks disagree on [batch, columns, rank]: {table[:, :3].tolist()}.")
    heights = table[:, 3].tolist()
    if sum(heights) < n:
        raise InvalidRequestError(f"A {sum(heights)}×{n} matrix is wide; pass its transpose.")
    if not 1 <= rank <= n:
        raise InvalidRequestError(f"The rank of a {sum(heights)}×{n} matrix must be from 1 to {n}, not {rank}.")
    return heights, bool(table[:, 4].all())
