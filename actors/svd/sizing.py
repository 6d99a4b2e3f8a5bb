"""The solver's route and memory, from shapes alone."""

from typing import Literal

CONVERTED_ELEMENTS = 1 << 20
"""On a CPU, a shard up to this size is converted to the working precision once; a larger one, block by block."""
SPARE_VECTORS = 16
"""The Gram route iterates on this many more vectors than it needs, which widens the gap that it converges by."""
CPU_BATCH_ELEMENTS = 1 << 16
GPU_BATCH_ELEMENTS = 1 << 28
"""A GiB in fp32: room for 128 experts of 2048×768."""
GPU_BATCH_COLUMNS = 2048
"""Up to this width a GPU takes a batch through the Gram route, since the Krylov route goes matrix by matrix."""


def batch_size(m_local: int, n: int, on_gpus: bool) -> int:
    """How many matrices the Gram route solves at once."""
    return max(1, (GPU_BATCH_ELEMENTS if on_gpus else CPU_BATCH_ELEMENTS) // (max(m_local, n) * n))


def krylov_dimension(rank: int) -> int:
    """The number of Krylov vectors that a trained weight typically needs."""
    return 6 * rank + 128


def choose_route(n: int, rank: int, gpu_batch: bool = False) -> Literal["gram", "krylov"]:
    """Forming WᵀW costs about as much as n/3 Krylov vectors, and a small one also saves many round trips."""
    return "gram" if n <= max(GPU_BATCH_COLUMNS if gpu_batch else 1024, 3 * krylov_dimension(rank)) else "krylov"


def needs_all_eigenvectors(n: int, rank: int) -> bool:
    """Whether the wanted vectors fill so much of the space that a dense eigensolver is cheaper than iterating."""
    return n < 5 * (rank + SPARE_VECTORS)


def working_bytes(m_local: int, n: int, rank: int) -> int:
    """Estimate the peak memory that solving one matrix on a CPU adds to its input, when the fp32 attempt passes."""
    thin_blocks = 6 * (m_local + n) * (rank + SPARE_VECTORS)
    if choose_route(n, rank) == "krylov":
        dimension = 3 * krylov_dimension(rank) // 2
        return 4 * (m_local * n + 2 * n * dimension + 4 * dimension**2 + thin_blocks)
    squares = 4 if needs_all_eigenvectors(n, rank) else 1
    return 4 * (min(m_local * n, 2 * CONVERTED_ELEMENTS) + squares * n * n + thin_blocks)
