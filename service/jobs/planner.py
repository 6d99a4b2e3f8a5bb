"""Checks a request against its model and the cluster."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray

from pissa_serve.actors.launch.reservation import available_ranks, check_cluster_fit
from pissa_serve.actors.models.architecture import Shapes
from pissa_serve.actors.models.transformers.outline import WholeModel, read_whole_model
from pissa_serve.clients.errors import PissaError, TooManyRequestsError, UnavailableError
from pissa_serve.clients.schemas.init import InitEstimate, InitRequest

if TYPE_CHECKING:
    from pissa_serve.actors.pissa.plan import InitPlan

PLAN_SECONDS = 120
MAX_WAITING = 24
"""Each holds one of the API's 40 threads, and status requests need the rest."""


def plan_on_cluster(request: InitRequest) -> "InitPlan":
    from pissa_serve.actors.pissa.plan import plan_job

    plan = plan_job(request, available_ranks())
    check_cluster_fit(plan.layout.ranks)
    return plan


class PlanningActor:
    def __init__(self) -> None:
        import pissa_serve.actors.pissa.destination  # noqa: F401 (so that the first request does not wait for it)

    def estimate(self, request: InitRequest) -> InitEstimate | PissaError:
        from pissa_serve.actors.pissa.destination import existing_artifact

        try:
            plan = plan_on_cluster(request)
            if request.output is not None:
                existing_artifact(plan)
            return plan.estimate()
        except PissaError as error:
            return error

    def read_whole_model(self, config: Mapping[str, Any], shapes: Shapes) -> WholeModel | PissaError:
        try:
            return read_whole_model(config, shapes)
        except PissaError as error:
            return error


class Planner:
    """Plans in a process of its own, since a model outside Megatron's families needs transformers and so torch."""

    def __init__(self) -> None:
        self._places = threading.Semaphore(MAX_WAITING)
        actor: Any = ray.remote(PlanningActor)
        self._actor = actor.options(num_cpus=0, max_concurrency=8, max_restarts=-1, max_task_retries=1).remote()

    def estimate(self, request: InitRequest) -> InitEstimate:
        """Raises whatever would refuse the job, its destination included."""
        estimate: InitEstimate = self._ask(request.model, self._actor.estimate, request)
        return estimate

    def read_whole_model(self, config: Mapping[str, Any], shapes: Shapes) -> WholeModel:
        whole: WholeModel = self._ask("the model", self._actor.read_whole_model, config, shapes)
        return whole

    def _ask(self, model: str, method: Any, *arguments: object) -> Any:
        if not self._places.acquire(blocking=False):
            raise TooManyRequestsError(f"The server is checking {MAX_WAITING} other jobs. Try again shortly.")
        try:
            answer = ray.get(method.remote(*arguments), timeout=PLAN_SECONDS)
        except ray.exceptions.GetTimeoutError:
            raise UnavailableError(f"Reading {model} took more than {PLAN_SECONDS} s.") from None
        except ray.exceptions.RayActorError:
            raise UnavailableError(f"The planner stopped while it read {model}.") from None
        finally:
            self._places.release()
        if isinstance(answer, PissaError):
            raise answer
        return answer
