"""The API as a Ray Serve application."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import serve

from pissa_serve.actors.launch.ray_internals import check_ray, confine_replica_listener, session_folder
from pissa_serve.clients.errors import UnavailableError
from pissa_serve.service.base.logs import write_logs
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.hosting.listener import handing_out, listen_while_running
from pissa_serve.service.pools.coordinators import HEAD_NODE

APPLICATION = "pissa"


def api_application(settings: Settings, listener_address: Path | None = None) -> Any:
    """With an address, the replicas take connections from the socket that is handed out there."""
    check_ray()

    def build() -> Any:
        from pissa_serve.service.http.app import build_app

        confine_replica_listener()
        write_logs(settings.data_dir / "logs", settings.log_days)
        app = build_app(settings)
        if listener_address:
            listen_while_running(app, listener_address, APPLICATION)
        return app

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
def deployed(settings: Settings, listener: socket.socket, external: bool) -> Iterator[None]:
    """Run the API on the connected Ray. It is gone before Ray stops, so that it blames no job for the shutdown."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with ExitStack() as stack:
        proxy: dict[str, Any] = {"proxy_location": "Disabled"}
        if external:  # its head may be another machine
            listener.close()
            proxy = {"proxy_location": "HeadOnly", "http_options": {"host": settings.host, "port": settings.port}}
        address = None if external else Path(session_folder(), "api.sock")
        if address:
            stack.enter_context(handing_out(listener, address))
        try:
            serve.start(**proxy, logging_config={"log_level": "WARNING"})
            serve.run(api_application(settings, address), name=APPLICATION)
        except (RuntimeError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
            raise UnavailableError(f"The API did not start: {redact(str(error))}") from error
        stack.callback(serve.delete, APPLICATION)
        yield
