"""A placement group with one actor per rank, joined in one process group. The caller needs no torch."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pissa_serve.actors.launch.machine import CORES_RESOURCE, check_fit
from pissa_serve.actors.launch.placement import bundle_size
from pissa_serve.actors.launch.rank_actor import Failure, RankActor
from pissa_serve.clients.errors import JobCancelledError, LayoutError, PissaError, RankError
from pissa_serve.clients.schemas.pools import RankInfo

POLL_SECONDS = 0.2
FROZEN_SECONDS = 600
GRACE_SECONDS = 2.0
"""How long after a failure the other ranks get to finish, or to turn out to be its cause."""
_LASTING = "pissa-pool-"

_RemoteRank: Any = ray.remote(concurrency_groups={"reports": 1})(RankActor)  # type: ignore[call-overload]


def available_ranks() -> int:
    """How many ranks the connected cluster runs at full speed: its spare GPUs, or without any its real cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(node.get("GPU", 0) for node in nodes)
    cores = sum(node.get(CORES_RESOURCE, node.get("CPU", 0)) for node in nodes)
    return max(1, int(gpus - _held("GPU").total() if gpus else cores))


def check_cluster_fit(ranks: int) -> None:
    """Refuse a number of ranks that the connected cluster could never place."""
    total = ray.cluster_resources()
    check_fit(ranks, gpus=int(total.get("GPU", 0)), cpus=int(total.get("CPU", 0)))
    resource = "GPU" if "GPU" in total else "CPU"
    if ranks > total[resource] - (held := _held(resource).total()):
        raise LayoutError(f"{ranks} ranks do not fit: pools hold {held} of the {total[resource]:.0f} {resource}s.")


def _held(resource: str) -> Counter[str]:
    """What lasting groups have reserved on each node, and waiting would therefore never free."""
    held: Counter[str] = Counter()
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(_LASTING) and group["state"] != "REMOVED":
            for index, bundle in group["bundles"].items():
                held[group["bundles_to_node_id"][index]] += int(bundle.get(resource, 0))
    return held


def _room(resource: str) -> list[int]:
    """How many ranks each node could take."""
    held, nodes = _held(resource), [node for node in ray.nodes() if node["Alive"]]
    return [int(min(n["Resources"].get(name, 0) for name in (resource, "CPU"))) - held[n["NodeID"]] for n in nodes]


class RankGroup:
    """Starts `ranks` processes, initializes torch.distributed in them and builds a worker on each.

    `worker_factory` is an import path, `package.module:name`; it is called with `args`. While the cluster is busy the
    constructor waits, subject to `cancelled` and `timeout` as in `call`. Use a group from one thread at a time.
    `together` lists the sizes of groups that should not be split between nodes.
    """

    def __init__(
        self,
        ranks: int,
        worker_factory: str,
        *args: Any,
        cancelled: Callable[[], bool] | None = None,
        timeout: float | None = None,
        lasting: bool = False,
        together: Iterable[int] = (),
    ) -> None:
        check_cluster_fit(ranks)
        gpus = int("GPU" in ray.cluster_resources())
        deadline = _deadline(timeout)
        self.ranks = ranks
        self.closed = False
        self._actors: list[Any] = []
        name = _LASTING + uuid.uuid4().hex if lasting else ""
        size = bundle_size(ranks, together, _room("GPU" if gpus else "CPU"))
        bundles = [{"CPU": float(size), "GPU": float(size * gpus)} for _ in range(ranks // size)]
        self._placement = placement_group(bundles, "PACK", name)
        try:
            for rank in range(ranks):
                bundle = PlacementGroupSchedulingStrategy(self._placement, rank // size)
                options = _RemoteRank.options(num_cpus=1, num_gpus=gpus, scheduling_strategy=bundle)
                self._actors.append(options.remote(rank, ranks))
            nodes = self._gather([actor.node.remote() for actor in self._actors], cancelled, deadline)
            opening = self._actors[0].open_rendezvous.remote(len(set(nodes)) == 1)
            [rendezvous] = self._gather([opening], cancelled, deadline)
            starts = [actor.start.remote(nodes, rendezvous, bool(gpus), worker_factory, args) for actor in self._actors]
            self._gather(starts, cancelled, deadline)
        except BaseException:
            self.close()
            raise

    def call(
        self,
        method: str,
        *args: Any,
        on_progress: Callable[[int, Any], None] | None = None,
        cancelled: Callable[[], bool] | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Call a method of every rank's worker with the same arguments and return the results in rank order.

        `on_progress(rank, value)` receives what ranks pass to `rank_reports.report_progress`. A true `cancelled()`
        raises JobCancelledError, and `timeout` seconds RankError. Any error closes the group, except a PissaError
        after which every rank has returned.
        """
        if self.closed:
            raise RankError("The ranks have been stopped.")
        calls = [actor.call.remote(method, args) for actor in self._actors]
        return self._gather(calls, cancelled, _deadline(timeout), on_progress)

    def vitals(self, timeout: float) -> tuple[RankInfo, ...]:
        return tuple(self._gather([actor.vitals.remote() for actor in self._actors], None, _deadline(timeout)))

    def close(self) -> None:
        """Stop the ranks and free the placement group."""
        if self.closed:
            return
        self.closed = True
        if not ray.is_initialized():
            return
        try:
            for actor in self._actors:
                ray.kill(actor)
        finally:
            remove_placement_group(self._placement)
        # A kill is asynchronous, and the caller may be about to remove files that a rank is still writing.
        if probes := [actor.node.remote() for actor in self._actors]:
            ray.wait(probes, num_returns=len(probes), timeout=GRACE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        heard = [time.monotonic()] * len(calls)
        try:
            while pending and time.monotonic() < deadline:
                ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=POLL_SECONDS)
                for call in ready:
                    rank = pending.pop(call)
                    results[rank] = _result(call, rank)
                    if isinstance(results[rank], Failure):
                        failures.append(results[rank])
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                if on_progress and not failures:
                    self._relay(on_progress, heard)
                if pending and cancelled and cancelled():
                    raise JobCancelledError("The job was cancelled.")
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

    def _relay(self, on_progress: Callable[[int, Any], None], heard: list[float]) -> None:
        asked = [actor.reports.remote() for actor in self._actors]
        ray.wait(asked, num_returns=len(asked), timeout=GRACE_SECONDS)
        for rank, answer in enumerate(asked):
            with suppress(RayError):  # a dead rank shows in the call itself
                for value in ray.get(answer, timeout=0):
                    on_progress(rank, value)
                heard[rank] = time.monotonic()
            if time.monotonic() - heard[rank] > FROZEN_SECONDS:
                raise RankError(f"Rank {rank} has shown no sign of life for {FROZEN_SECONDS} s.")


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
