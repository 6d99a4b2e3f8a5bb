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
from pissa_serve.actors.svd.results import Results
from pissa_serve.actors.svd.rows import Rows
from pissa_serve.actors.svd.sizing import batch_size, choose_route
from pissa_serve.actors.svd.subspaces import full_subspace, gram_subspace, krylov_subspace
from pissa_serve.actors.svd.triplets import Triplets
from pissa_serve.clients.errors import InvalidRequestError, RankError

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")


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
    shards: Tensor
    results: Results
    exchange: Exchange
    heights: list[int]
    rank: int
    seed: int
    device: torch.device
    on_gpus: bool
    redoing: bool = False

    def solve(self, indices: list[int], methods: tuple[_Method, ...]) -> None:
        """Solve these matrices of the shards together, by the first method that each passes."""
        if not methods:
            raise RankError("Even a full SVD in fp64 left a residual above the tolerance.")
        try:
            failed = self.exchange.attempt(lambda: self._attempt(indices, methods[0]))
        except AttemptFailedError as error:
            if self.redoing and len(methods) == 1:
                raise RankError(f"The decomposition failed on the CPU too ({error}).") from error
            reason = str(error)
        else:
            # A surer method needs more memory, which a CPU's estimate allows only for one matrix.
            for again in _pieces(failed, len(indices) if self.on_gpus else 1):
                self.solve(again, methods[1:])
            return
        self._redo(indices, methods, reason)  # outside the handler, so that the attempt's tensors are freed first

    def _redo(self, indices: list[int], methods: tuple[_Method, ...], reason: str) -> None:
        if self.on_gpus and len(indices) > 1:
            logger.info("The solver failed on a batch of %d and tries its halves (%s).", len(indices), reason)
            for half in _pieces(indices, -(-len(indices) // 2)):
                self.solve(half, methods)
            return
        logger.warning("The solver failed on %s and tries again on the CPU (%s).", self.device, reason)
        on_cpu = replace(self, device=CPU, on_gpus=False, redoing=True)
        for index in indices:
            on_cpu.solve([index], methods[1:] if self.redoing else methods)

    def _attempt(self, indices: list[int], method: _Method) -> list[int]:
        """Store the matrices' triplets, and return those of the matrices that need a surer method."""
        first, end = indices[0], indices[-1] + 1
        shards = self.shards[first:end] if end - first == len(indices) else self.shards[indices]
        rows = Rows(shards, self.heights, self.exchange, self.device, method.dtype)
        subspace = method.subspace(rows, self.rank, self.seed)
        if subspace is None:
            return indices
        found, failed = extract(rows, subspace, method.name + ("+cpu" if self.redoing else ""))
        self.results.put(indices, found)
        return [indices[position] for position in failed]


def _pieces(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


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
    route = choose_route(n, rank, gpu_batch=on_gpus and batch > 1)
    together = batch_size(max(heights), n, on_gpus) if route == "gram" else 1
    results = Results(batch, height, n, rank)
    solver = _Solver(shards, results, exchange, heights, rank, seed % 2**63, device, on_gpus)
    with torch.inference_mode(), exact_products(device):
        for indices in _pieces(list(range(batch)), together):
            solver.solve(indices, _METHODS[route])
    triplets = results.triplets()
    if not triplets.s.isfinite().all():
        raise InvalidRequestError("A matrix's largest singular value is beyond the range of float32.")
    return triplets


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
