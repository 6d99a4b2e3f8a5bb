"""Turns written weights into a PEFT adapter or a merged model. That needs torch and may take long, so it is a task."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import PissaError, RankError
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.service.base.pool_plan import PoolPlan
from pissa_serve.service.pools.planning.state import Files
from pissa_serve.service.pools.ranks import SLOW_DEADLINES


def export(plan: PoolPlan, weights: str, output: str, request: SaveRequest) -> Files | PissaError:
    from pissa_serve.actors.adapters.export import export_merged, export_peft

    try:
        if request.format == "merged":
            files = export_merged(weights, plan.source, plan.architecture, output, request.dtype)
        else:
            dtype, form = request.dtype or "float32", request.expert_format
            files = export_peft(weights, plan.source, plan.architecture, output, dtype, form, request.engine)
        open_store(weights).clear()
    except PissaError as error:
        return error
    return files


_remote_export: Any = ray.remote(num_cpus=0, max_retries=0)(export)


class Exports:
    def __init__(self, plan: PoolPlan) -> None:
        self._plan = plan
        self._deadlines: dict[Any, float] = {}
        """Of the running tasks."""

    def begin(
        self, weights: str, output: str, request: SaveRequest, then: Callable[[Files | PissaError], None]
    ) -> None:
        """`then` is called on another thread."""
        task = _remote_export.remote(self._plan, weights, output, request)
        self._deadlines[task] = time.monotonic() + SLOW_DEADLINES * self._plan.settings.deadline_seconds
        task.future().add_done_callback(lambda done: then(self._outcome(task, done)))

    def cancel(self, due_before: float) -> None:
        for task, deadline in list(self._deadlines.items()):
            if deadline < due_before:
                ray.cancel(task, force=True)

    def _outcome(self, task: Any, done: Future[Files | PissaError]) -> Files | PissaError:
        late = self._deadlines.pop(task) < time.monotonic()
        if error := done.exception():
            cause = getattr(error, "cause", None) or "its process crashed, was killed or ran out of memory"
            return RankError(f"The export failed: {'it missed its deadline' if late else cause}.")
        return done.result()
