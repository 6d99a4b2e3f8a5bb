"""An init job on Ray. The driver imports no torch."""

from collections.abc import Callable

from pissa_serve.actors.launch.placement import group_sizes
from pissa_serve.actors.launch.rank_group import RankGroup
from pissa_serve.actors.pissa.plan import InitPlan
from pissa_serve.actors.pissa.stages import Cancelled, produce
from pissa_serve.clients.schemas.init import Progress
from pissa_serve.clients.schemas.manifest import Manifest

WORKER = "pissa_serve.actors.pissa.worker:InitWorker"


def run_job(
    plan: InitPlan, *, on_progress: Callable[[Progress], None] = lambda _: None, cancelled: Cancelled = lambda: False
) -> Manifest:
    """Run the job on the connected cluster, or answer it from the destination.

    Progress counts matrices while decomposing and bytes while writing.
    """
    return produce(
        plan,
        lambda stop: RankGroup(plan.layout.ranks, WORKER, plan, cancelled=stop, together=group_sizes(plan.layout)),
        on_progress,
        cancelled,
    )
