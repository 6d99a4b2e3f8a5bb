"""An init job on the ranks of an existing process group, as under torchrun. No Ray."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist

from pissa_serve.actors.distributed.rank_call import RankCall, Result
from pissa_serve.actors.pissa.plan import InitPlan
from pissa_serve.actors.pissa.stages import Cancelled, produce
from pissa_serve.actors.pissa.worker import InitWorker
from pissa_serve.clients.errors import LayoutError
from pissa_serve.clients.schemas.init import Progress
from pissa_serve.clients.schemas.manifest import Manifest


def run_distributed(plan: InitPlan, *, on_progress: Callable[[Progress], None] = lambda _: None) -> Manifest:
    """Every rank calls this with the same plan and gets the manifest. The first rank also directs the job.

    A rank that fails raises, and should then exit, which ends the others' collectives.
    """
    if dist.get_world_size() != plan.layout.ranks:
        raise LayoutError(f"The plan is for {plan.layout}, but the process group has {dist.get_world_size()}.")
    ranks = _LockstepRanks(plan)
    if dist.get_rank() == 0:
        manifest = produce(plan, lambda _: nullcontext(ranks), on_progress, lambda: False, tidy=plan.layout.ranks == 1)
        _broadcast(manifest)
        return manifest
    while not isinstance(order := _broadcast(None), Manifest):
        ranks.obey(order)
    return order


class _LockstepRanks:
    def __init__(self, plan: InitPlan) -> None:
        self._plan = plan
        self._worker: InitWorker | None = None

    def call(
        self, call: RankCall[Result], *, on_progress: Callable[[int, Any], None], cancelled: Cancelled
    ) -> list[Result]:
        """The directing rank is busy during a call, so progress and a lost claim show only between calls."""
        _broadcast(call)
        return self.obey(call)

    def obey(self, call: RankCall[Result]) -> list[Result]:
        self._worker = self._worker or InitWorker(self._plan)
        results: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(results, self._worker.handle(call))
        return results


def _broadcast(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]
