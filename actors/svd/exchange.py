"""Collectives that a failing rank can leave without hanging the others.

Every transfer is preceded by a vote. A rank that fails casts one vote that says so; it meets the others' next vote,
wherever they are, and they all leave the attempt together.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.distributed.memory import is_out_of_memory
from pissa_serve.clients.errors import RankError

Result = TypeVar("Result")

STAGE_BYTES = 1 << 20
_WELL, _FAILED, _BROKEN = range(3)
_ARITHMETIC_FAILURES = (torch.linalg.LinAlgError, FloatingPointError)  # type: ignore[attr-defined]
_CUDA_LIBRARY_FAILURES = ("cusolver error", "CUBLAS_STATUS_ALLOC_FAILED")


class AttemptFailedError(Exception):
    """Raised on all ranks when an attempt ran out of memory or its arithmetic failed on any of them."""


def _may_pass_on_retry(error: Exception) -> bool:
    """Exhausted memory and failed linear algebra. Any other error is a fault that a redo would only hide."""
    if is_out_of_memory(error) or isinstance(error, _ARITHMETIC_FAILURES):
        return True
    # torch has no classes for these.
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _CUDA_LIBRARY_FAILURES)


class Exchange:
    """The ranks that hold one matrix. Rank 0 leads: it makes every decision that depends on the data."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.size = 1 if group is None else dist.get_world_size(group)
        self.index = 0 if group is None else dist.get_rank(group)
        self.leads = self.index == 0
        self._group = group
        if self.size > 1:
            wire = torch.device("cpu")
            if "nccl" in dist.get_backend(group):
                wire = device if device.type == "cuda" else torch.device("cuda")
            # Reserved up front: a rank whose GPU has since filled up must still be able to talk over NCCL.
            self._stage = torch.empty(STAGE_BYTES, dtype=torch.uint8, device=wire)

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Run work that uses this exchange. It succeeds on all ranks or raises on all."""
        try:
            result = work()
        except (AttemptFailedError, RankError):
            raise
        except Exception as error:
            if not _may_pass_on_retry(error):
                self._vote(_BROKEN)
                raise
            self._vote(_FAILED)
            raise AttemptFailedError(f"{type(error).__name__}: {error}") from error
        self.agree()
        return result

    def agree(self, number: int = 0) -> int:
        """Return the largest number that any rank gives, provided that all are well."""
        health, number = self._vote(_WELL, number)
        if health != _WELL:
            raise AttemptFailedError("another rank's attempt failed")
        return number

    def sum(self, tensor: Tensor) -> Tensor:
        """Add a tensor up over the ranks, overwriting it. Only the leader gets the sum."""
        return self._collect(tensor, partial(dist.reduce, group=self._group, group_dst=0))

    def gather(self, tensor: Tensor) -> Tensor:
        """Stack every rank's small tensor along a new first dimension."""
        slots = tensor.new_zeros(self.size, *tensor.shape)
        slots[self.index] = tensor
        return self.share(self.sum(slots))

    def share(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Return the source rank's tensor. The others pass one of the same shape, which may be overwritten."""
        return self._collect(tensor, partial(dist.broadcast, group=self._group, group_src=source))

    def from_leader(self, work: Callable[[], Sequence[Tensor]], like: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
        """Compute tensors of the given shapes on the leader alone, so that all ranks get the same bits."""
        tensors = work() if self.leads else [like.new_empty(shape) for shape in shapes]
        return [self.share(tensor.to(like)) for tensor in tensors]

    def _collect(self, tensor: Tensor, collective: Callable[[Tensor], object]) -> Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()
            self.agree()
            self._transfer(tensor, collective)
        return tensor

    def _vote(self, health: int, number: int = 0) -> tuple[int, int]:
        if self.size == 1:
            return health, number
        ballot = torch.tensor([health, number], device="cpu")
        self._transfer(ballot, partial(dist.all_reduce, op=dist.ReduceOp.MAX, group=self._group))
        worst, number = ballot.tolist()
        if worst == _BROKEN and health != _BROKEN:
            raise RankError("Another rank failed during the decomposition.")
        return worst, number

    def _transfer(self, tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
        stage = self._stage.view(tensor.dtype)
        try:
            if tensor.is_cuda and stage.is_cuda:
                collective(tensor)
                return
            for piece in tensor.view(-1).split(len(stage)):
                staged = stage[: len(piece)].copy_(piece)
                collective(staged)
                piece.copy_(staged)
        except RuntimeError as error:
            raise RankError(f"The ranks lost contact during the decomposition: {error}") from error
