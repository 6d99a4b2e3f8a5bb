"""The producer without a server: what `pissa init` runs."""

from collections.abc import Callable
from contextlib import ExitStack

from pissa_serve.actors.launch.machine import check_local_fit, local_ranks
from pissa_serve.actors.pissa.destination import existing_artifact
from pissa_serve.actors.pissa.plan import InitPlan, plan_job
from pissa_serve.clients.schemas.init import InitEstimate, InitRequest, Progress
from pissa_serve.clients.schemas.manifest import Manifest
from pissa_serve.service.hosting.embedded_ray import embedded_ray, external_address


def estimate(request: InitRequest) -> InitEstimate:
    with ExitStack() as stack:
        plan = _plan(request, stack)
        if request.output is not None:
            existing_artifact(plan)  # a dry run refuses what the job would
        return plan.estimate()


def produce(request: InitRequest, on_progress: Callable[[Progress], None]) -> tuple[Manifest, bool]:
    """The artifact's manifest, and whether this call made it. Every refusal comes before an embedded Ray starts."""
    with ExitStack() as stack:
        on_progress(Progress(stage="planning"))
        plan = _plan(request, stack)
        if manifest := existing_artifact(plan):
            return manifest, False
        if not external_address():
            stack.enter_context(embedded_ray())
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
