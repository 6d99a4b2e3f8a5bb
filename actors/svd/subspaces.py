"""Three ways to the span of the top right singular vectors. Each returns [batch, n, rank], the same on all ranks."""

import torch
from torch import Tensor

from pissa_serve.actors.svd.lanczos import lanczos_eigenvectors
from pissa_serve.actors.svd.rows import Rows
from pissa_serve.actors.svd.sizing import KRYLOV_BLOCK, gram_block, needs_all_eigenvectors


def gram_subspace(rows: Rows, rank: int, seed: int) -> Tensor:
    """Form WᵀW and take its top eigenvectors."""
    gram = rows.gram()

    def dense(matrices: Tensor) -> Tensor:
        vectors: Tensor = torch.linalg.eigh(matrices).eigenvectors
        return vectors[..., -rank:].flip(-1)

    def iterative(matrix: Tensor) -> Tensor:
        found = lanczos_eigenvectors(lambda x: torch.mm(x, matrix), matrix[0], rank, gram_block(rank), seed)
        return dense(matrix) if found is None else found.T

    def solve() -> list[Tensor]:
        # On a GPU one batched call beats many small steps.
        if gram.is_cuda or needs_all_eigenvectors(rows.width, rank):
            return [dense(gram)]
        return [torch.stack([iterative(matrix) for matrix in gram])]

    return rows.exchange.from_leader(solve, gram, (rows.batch, rows.width, rank))[0]


def krylov_subspace(rows: Rows, rank: int, seed: int) -> Tensor | None:
    """Iterate with WᵀW without forming it, for a batch of one. None means that it did not converge.

    The leader runs the iteration and announces each block's height; the others multiply until it announces zero.
    """
    exchange = rows.exchange
    rows.pack()

    def multiply(x: Tensor) -> Tensor:
        return rows.times_gram(exchange.share(x))

    def announce(x: Tensor) -> Tensor:
        exchange.agree(len(x))
        return multiply(x)

    found = None
    if exchange.leads:
        found = lanczos_eigenvectors(announce, rows.empty(rows.width), rank, KRYLOV_BLOCK, seed)
    while height := exchange.agree():
        multiply(rows.empty(height, rows.width))
    if not exchange.agree(found is not None):
        return None
    return exchange.share(rows.empty(rank, rows.width) if found is None else found).T.unsqueeze(0)


def full_subspace(rows: Rows, rank: int, seed: int) -> Tensor:
    """Take the full SVD of W's triangular factor, which each rank in turn updates with its rows.

    Unlike the other two this does not square the condition number. It has no use for the seed.
    """
    exchange, n = rows.exchange, rows.width
    triangle = rows.empty(rows.batch, n, n).zero_()
    for turn in range(exchange.size):
        if turn == exchange.index:
            for block in rows.blocks(n):
                triangle = torch.linalg.qr(torch.cat([triangle, block], dim=1), mode="r").R
        triangle = exchange.share(triangle, source=turn)

    def solve() -> list[Tensor]:
        return [torch.linalg.svd(triangle, driver="gesvd" if triangle.is_cuda else None).Vh[:, :rank].mT.clone()]

    return exchange.from_leader(solve, triangle, (rows.batch, n, rank))[0]
