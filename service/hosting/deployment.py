"""The API as a Ray Serve application."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve

from pissa_serve.actors.launch.ray_internals import check_ray, confine_replica_listener
from pissa_serve.clients.errors import UnavailableError
from pissa_serve.service.base.logs import write_logs
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.coordinators import HEAD_NODE

APPLICATION = "pissa"


def api_application(settings: Settings) -> Any:
    check_ray()

    def build() -> Any:
        from pissa_serve.service.http.app import build_app

        confine_replica_listener()
        write_logs(settings.data_dir / "logs", settings.log_days)
        return build_app(settings)

    @serve.deployment(
        name="api",
        num_replicas=settings.api_replicas,
        max_ongoing_requests=2**14,  # twice as many as may wait for futures
        ray_actor_options={"num_cpus": 0, "resources": HEAD_NODE},
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=5,
        logging_config={"enable_access_log": False},
    )
    @serve.ingress(build)
    class Api:
        pass

    return Api.bind()  # type: ignore[attr-defined]


@contextmanager
def deployed(settings: Settings) -> Iterator[None]:
    """Run the API on the connected Ray. It is gone before Ray stops, so that it blames no job for the shutdown."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": settings.host, "port": settings.port},
            logging_config={"log_level": "WARNING"},
        )
        serve.run(api_application(settings), name=APPLICATION)
    except (RuntimeError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
        raise UnavailableError(f"The API did not start: {redact(str(error))}") from error
    try:
        yield
    finally:
        serve.delete(APPLICATION)
