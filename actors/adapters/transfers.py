"""Work that waits for the object store, done beside the calls and ended by all ranks together."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pissa_serve.actors.distributed.agreement import together
from pissa_serve.clients.errors import PissaError

Result = TypeVar("Result")

AGREEMENT_SECONDS = 0.02
"""While several ranks wait for transfers, they compare notes so often."""


@dataclass(eq=False)
class Transfer:
    future: Future[Any]
    end: Callable[[Any], None]
    may_end: Callable[[], bool]


class Transfers:
    """Every rank begins the same transfers in the same order. Each has a thread, so none waits for another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: list[Transfer] = []

    def begin(
        self,
        action: Callable[[], Result],
        end: Callable[[Result | PissaError], None],
        may_end: Callable[[], bool] = lambda: True,
    ) -> Transfer:
        """`action` must use no collective. `end` may: it runs on the main thread, once all ranks' actions are done.

        It gets this rank's result, or the error of any rank. `may_end` holds it back, and must be the same on all.
        """
        transfer = Transfer(Future(), end, may_end)
        self._pending.append(transfer)
        threading.Thread(target=self._run, args=(action, transfer.future), daemon=True).start()
        return transfer

    def drop(self, transfer: Transfer) -> None:
        """Its action runs on, and nobody hears of it."""
        self._pending.remove(transfer)

    def finish(self, transfer: Transfer) -> None:
        """Collective: wait for this transfer, and end it."""
        self._pending.remove(transfer)
        try:
            outcome = together(transfer.future.result)
        except PissaError as error:
            outcome = error
        transfer.end(outcome)

    def settle(self, seconds: float = 0.0, until: Callable[[], bool] = lambda: True) -> None:
        """End the transfers that are done on all ranks, and go on waiting for more up to so long, or `until` it holds.

        Collective only while a transfer is pending. `until` must be the same on all ranks.
        """
        deadline = time.monotonic() + seconds
        while transfers := list(self._pending):
            *done, time_left = _on_all_ranks(
                [*(transfer.future.done() for transfer in transfers), time.monotonic() < deadline]
            )
            ended = False
            for transfer, is_done in zip(transfers, done, strict=True):
                if is_done and transfer in self._pending and transfer.may_end():
                    self.finish(transfer)
                    ended = True
            if ended and seconds and not until():
                continue  # an end may have begun another transfer, or let one go that was held back
            if until() or not time_left:
                return
            self._sleep([transfer for transfer, is_done in zip(transfers, done, strict=True) if not is_done], deadline)

    def _sleep(self, transfers: list[Transfer], deadline: float) -> None:
        seconds = max(0.0, deadline - time.monotonic())
        running = [transfer.future for transfer in transfers if not transfer.future.done()]
        if dist.get_world_size() > 1:
            seconds = min(seconds, AGREEMENT_SECONDS)
        elif len(running) < len(transfers):
            return
        if running:
            wait(running, seconds, FIRST_COMPLETED)
        else:
            time.sleep(seconds)

    def _run(self, action: Callable[[], Result], future: Future[Result]) -> None:
        # A new thread starts on the first GPU, where even pinning host memory would open a context.
        on_gpu = self._device.type == "cuda"
        try:
            with torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext():
                future.set_result(action())
        except BaseException as error:
            future.set_exception(error)


def _on_all_ranks(flags: list[bool]) -> list[bool]:
    if dist.get_world_size() == 1:
        return flags
    shared = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(shared, dist.ReduceOp.MIN)
    return [bool(flag) for flag in shared.tolist()]
