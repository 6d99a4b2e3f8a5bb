"""The solver's route and memory, from shapes alone."""

from typing import Literal

CONVERTED_ELEMENTS = 1 << 20
"""On a CPU, a shard up to this size is converted to the working precision once; a larger one, block by block."""
SPARE_VECTORS = 16
"""So many eigenvalues beyond the wanted ones show whether the spectrum is crowded there."""
KRYLOV_BLOCK = 16
"""The vectors of one step on the Krylov route, where a step reads all of W and crosses the ranks."""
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


def gram_block(rank: int) -> int:
    """The vectors of one step on a Gram matrix. Steps are cheap there, and narrow ones need fewer vectors in all."""
    return min(KRYLOV_BLOCK, 4 * max(1, rank // 32))


def basis_size(rank: int, block: int) -> int:
    """The most vectors that Lanczos holds. It first tests convergence with so many, when that has a chance."""
    return 3 * rank + 12 * block


def choose_route(n: int, rank: int, gpu_batch: bool = False) -> Literal["gram", "krylov"]:
    """Forming WᵀW costs about as much as n/3 Krylov vectors, and a small one also saves many round trips."""
    return "gram" if n <= max(GPU_BATCH_COLUMNS if gpu_batch else 1024, 3 * krylov_dimension(rank)) else "krylov"


def needs_all_eigenvectors(n: int, rank: int) -> bool:
    """Whether the wanted vectors fill so much of the space that a dense eigensolver is cheaper than iterating."""
    return n < 5 * (rank + SPARE_VECTORS)


def working_bytes(m_local: int, n: int, rank: int, *, by_rows: bool = False) -> int:
    """Estimate the peak memory that solving one matrix on a CPU adds to its input, when the fp32 attempt passes.

    `by_rows` promises that the shard is not a transposed view, which the Krylov route would copy.
    """
    thin_blocks = 6 * (m_local + n) * (rank + SPARE_VECTORS)
    converted = min(m_local * n, 2 * CONVERTED_ELEMENTS)
    if choose_route(n, rank) == "krylov":
        copy = 0 if by_rows else m_local * n
        return 4 * (copy + converted + max(thin_blocks, _lanczos_elements(n, rank, KRYLOV_BLOCK)))
    if needs_all_eigenvectors(n, rank):
        return 4 * (converted + 4 * n * n + thin_blocks)
    return 4 * (converted + n * n + max(thin_blocks, _lanczos_elements(n, rank, gram_block(rank))))


def _lanczos_elements(n: int, rank: int, block: int) -> int:
    """In fp32 numbers: the basis and what a restart keeps of it, and five small fp64 squares for its eigenproblem."""
    size = basis_size(rank, block)
    return 2 * n * size + 10 * size**2
