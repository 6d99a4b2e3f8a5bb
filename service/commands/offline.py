"""The producer without a server: what `pissa init` runs."""

import atexit
import gc
from collections.abc import Callable
from contextlib import ExitStack

from pissa_serve.actors.launch.fork_server import INIT_MODULES, MEGATRON_INIT_MODULES
from pissa_serve.actors.launch.machine import check_local_fit, local_ranks
from pissa_serve.actors.pissa.destination import existing_artifact
from pissa_serve.actors.pissa.plan import InitPlan, plan_job
from pissa_serve.clients.cli.display import show_left_out
from pissa_serve.clients.schemas.init import InitEstimate, InitRequest, Progress
from pissa_serve.clients.schemas.manifest import Manifest
from pissa_serve.service.hosting.embedded_ray import embedded_ray, external_address, prepared_ray


def estimate(request: InitRequest) -> InitEstimate:
    with ExitStack() as stack:
        plan = _plan(request, stack)
        if request.output is not None:
            existing_artifact(plan)  # a dry run refuses what the job would
        return plan.estimate()


def produce(request: InitRequest, on_progress: Callable[[Progress], None]) -> tuple[Manifest, bool]:
    """The artifact's manifest, and whether this call made it. Every refusal comes before an embedded Ray starts."""
    atexit.register(gc.freeze)  # or Python would search all that Ray has imported for garbage as it exits
    needs_megatron = request.verify or max(request.tp or 1, request.etp or 1) > 1
    with ExitStack() as stack:
        # Importing torch takes longer than planning and Ray's start together, so it begins first.
        connect = stack.enter_context(
            prepared_ray(rank_modules=MEGATRON_INIT_MODULES if needs_megatron else INIT_MODULES)
        )
        on_progress(Progress(stage="planning"))
        plan = _plan(request, stack)
        show_left_out(plan.left_out, request.rank)
        if manifest := existing_artifact(plan):
            return manifest, False
        if not external_address():
            connect()
        from pissa_serve.actors.launch.init_job import run_job

        return run_job(plan, on_progress=on_progress), True


def _plan(request: InitRequest, stack: ExitStack) -> InitPlan:
    """The user's cluster is joined first, since its size decides the layout."""
    if external_address():
        stack.enter_context(embedded_ray())
        from pissa_serve.service.jobs.planner import plan_on_cluster

        return plan_on_cluster(request)
    plan = plan_job(request, local_ranks())
    check_local_fit(plan.layout.ranks)
    return plan
