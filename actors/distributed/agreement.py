"""Make all ranks succeed or fail together."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from pissa_serve.actors.distributed.memory import is_out_of_memory
from pissa_serve.clients.errors import PissaError, UnavailableError

Result = TypeVar("Result")


def together(action: Callable[[], Result]) -> Result:
    """Run a local action that uses no collective. If it is refused or runs out of memory anywhere, all ranks raise."""
    error: PissaError | None = None
    try:
        result = action()
    except PissaError as refusal:
        error = refusal
    except (MemoryError, RuntimeError) as cause:
        if not is_out_of_memory(cause):
            raise
        error = UnavailableError(f"Rank {dist.get_rank()} is out of memory.")
    if largest(error is not None):
        raise next(each for each in from_all_ranks(error) if each is not None)
    return result


def largest(value: int) -> int:
    if dist.get_world_size() == 1:
        return int(value)
    shared = torch.tensor(int(value))
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


def from_all_ranks(value: Result) -> list[Result]:
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
