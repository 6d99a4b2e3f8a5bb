"""A placement group with one actor per rank, joined in one process group. The caller needs no torch."""

import pickle
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar

import ray
from ray.exceptions import RayError

from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.launch.rank_actor import Failure, RankActor
from pissa_serve.actors.launch.reservation import Reservation
from pissa_serve.actors.launch.watchdog import Watchdog
from pissa_serve.actors.training.calls import Reply
from pissa_serve.clients.errors import JobCancelledError, PissaError, RankError
from pissa_serve.clients.schemas.pools import RankInfo

Result = TypeVar("Result")

INLINE_BYTES = 2**15
"""A longer message goes into Ray's object store once. Copying a shorter one for each rank costs less."""
QUICK_SECONDS = 1.0
POLL_SECONDS = 0.2
GRACE_SECONDS = 2.0
"""How long after a failure the other ranks get to finish, or to turn out to be its cause."""

_RemoteRank: Any = ray.remote(concurrency_groups={"reports": 1})(RankActor)  # type: ignore[call-overload]


class RankGroup:
    """Starts `ranks` processes, initializes torch.distributed in them and builds a worker on each.

    `worker_factory` is an import path, `package.module:name`; it is called with `args`. While the cluster is busy the
    constructor waits, subject to `cancelled` and `timeout` as in `call`. Use a group from one thread at a time.
    `together` lists the sizes of groups that should not be split between nodes. `reservation` names a lasting one.
    """

    def __init__(
        self,
        ranks: int,
        worker_factory: str,
        *args: Any,
        cancelled: Callable[[], bool] | None = None,
        timeout: float | None = None,
        reservation: str | None = None,
        together: Iterable[int] = (),
    ) -> None:
        deadline = _deadline(timeout)
        self.ranks = ranks
        self.closed = False
        self._actors: list[Any] = []
        self._reservation = Reservation(ranks, together, reservation)
        try:
            for rank in range(ranks):
                self._actors.append(_RemoteRank.options(**self._reservation.options(rank)).remote(rank, ranks))
            nodes = self._gather([actor.node.remote() for actor in self._actors], cancelled, deadline)
            opening = self._actors[0].open_rendezvous.remote(len(set(nodes)) == 1)
            [rendezvous] = self._gather([opening], cancelled, deadline)
            starts = [actor.start.remote(nodes, rendezvous, worker_factory, args) for actor in self._actors]
            self._gather(starts, cancelled, deadline)
        except BaseException:
            self.close()
            raise

    def call(
        self,
        call: RankCall[Result],
        *,
        on_progress: Callable[[int, Any], None] | None = None,
        cancelled: Callable[[], bool] | None = None,
        timeout: float | None = None,
    ) -> list[Result]:
        """Give the message to every rank's `worker.handle`, and return the results in rank order.

        `on_progress(rank, value)` receives what ranks pass to `rank_reports.report_progress`. A true `cancelled()`
        raises JobCancelledError, and `timeout` seconds RankError. Any error closes the group, except a PissaError
        after which every rank has returned.
        """
        if self.closed:
            raise RankError("The ranks have been stopped.")
        calls = [actor.call.remote(call) for actor in self._actors]
        return self._gather(calls, cancelled, _deadline(timeout), on_progress)

    def send(self, call: RankCall[Result], *, timeout: float | None) -> Reply[Result]:
        """A quicker `call` for a pool's many short ones, which returns only the first rank's reply."""
        if self.closed:
            raise RankError("The ranks have been stopped.")
        deadline, message = _deadline(timeout), pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
        shared = ray.put(message) if self.ranks > 1 and len(message) > INLINE_BYTES else message
        calls = [actor.handle.remote(shared) for actor in self._actors]
        answers = self._gather_quickly(calls, deadline) or self._gather(calls, None, deadline)
        reply: Reply[Result] = pickle.loads(answers[0])
        return reply

    def vitals(self, timeout: float) -> tuple[RankInfo, ...]:
        return tuple(self._gather([actor.vitals.remote() for actor in self._actors], None, _deadline(timeout)))

    def close(self) -> None:
        """Stop the ranks and leave their places."""
        if self.closed:
            return
        self.closed = True
        if not ray.is_initialized():
            return
        try:
            for actor in self._actors:
                ray.kill(actor)
        finally:
            self._reservation.leave()
        # A kill is asynchronous, and the caller may be about to remove files that a rank is still writing.
        if probes := [actor.node.remote() for actor in self._actors]:
            ray.wait(probes, num_returns=len(probes), timeout=GRACE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _gather_quickly(self, calls: list[Any], deadline: float) -> list[Any] | None:
        """One wait for the usual case, in which all ranks answer soon and well. Otherwise None."""
        try:
            answers: list[Any] = ray.get(calls, timeout=max(0.0, min(QUICK_SECONDS, deadline - time.monotonic())))
        except RayError:
            return None
        except BaseException:
            self.close()
            raise
        return None if any(isinstance(answer, Failure) for answer in answers) else answers

    def _gather(
        self,
        calls: list[Any],
        cancelled: Callable[[], bool] | None,
        deadline: float,
        on_progress: Callable[[int, Any], None] | None = None,
    ) -> list[Any]:
        pending = {call: rank for rank, call in enumerate(calls)}
        results: list[Any] = [None] * len(calls)
        failures: list[Failure] = []
        watchdog = Watchdog(len(calls))
        try:
            while pending:
                if cancelled and cancelled():  # before the wait, or calls that end within one would never ask
                    raise JobCancelledError("The job was cancelled.")
                ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=POLL_SECONDS)
                for call in ready:
                    rank = pending.pop(call)
                    results[rank] = _result(call, rank)
                    if isinstance(results[rank], Failure):
                        failures.append(results[rank])
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                if on_progress and not failures:
                    self._relay(on_progress, watchdog, list(pending.values()))
                if time.monotonic() >= deadline:
                    break
            if pending and not failures:
                late = ", ".join(map(str, pending.values()))
                raise RankError(f"No answer in time from rank{'s' * (len(pending) > 1)} {late}.")
        except BaseException:
            self.close()
            raise
        if pending or not all(failure.deliberate for failure in failures):
            self.close()
        if failures:
            raise _root_cause(failures)
        return results

    def _relay(self, on_progress: Callable[[int, Any], None], watchdog: Watchdog, busy: list[int]) -> None:
        asked = [actor.reports.remote() for actor in self._actors]
        ray.wait(asked, num_returns=len(asked), timeout=GRACE_SECONDS)
        for rank, answer in enumerate(asked):
            with suppress(RayError):  # a dead rank shows in the call itself
                reports, pulse = ray.get(answer, timeout=0)
                watchdog.hear(rank, pulse, bool(reports))
                for value in reports:
                    on_progress(rank, value)
        watchdog.check(busy)


def _deadline(timeout: float | None) -> float:
    return float("inf") if timeout is None else time.monotonic() + timeout


def _result(call: Any, rank: int) -> Any:
    """A death is raised at once: it explains whatever the other ranks made of their broken connections."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as cause:
        raise RankError(f"Rank {rank} failed: {cause.cause}") from cause
    except RayError as cause:
        raise RankError(f"Rank {rank} died: it crashed, was killed or ran out of memory.") from cause


def _root_cause(failures: list[Failure]) -> PissaError:
    return min(failures, key=lambda failure: (not failure.deliberate, failure.time)).error
