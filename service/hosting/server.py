"""Starts and stops the whole service: data folder, records, Ray and the API."""

import os
import shlex
import signal
import socket
import threading
from contextlib import ExitStack

from pydantic import SecretStr

from pissa_serve.actors.launch.machine import check_local_fit
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ConflictError, InvalidRequestError
from pissa_serve.clients.schemas.keys import KEY_PREFIX
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.service.base.logs import write_logs
from pissa_serve.service.base.memory.hardware import this_machine
from pissa_serve.service.base.memory.refusal import check_memory
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.hosting import data_folder
from pissa_serve.service.hosting.embedded_ray import embedded_ray, external_address
from pissa_serve.service.hosting.ownership import owning
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.jobs import JobRecords
from pissa_serve.service.records.pools import PoolRecords


def run_server(settings: Settings) -> None:
    """Serve until interrupted. Whatever can be refused is refused before Ray starts."""
    lost: list[ConflictError] = []

    def stop_at_once(error: ConflictError) -> None:
        lost.append(error)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    with ExitStack() as stack:
        listener, external = stack.enter_context(_listen(settings.host, settings.port)), bool(external_address())
        holder = stack.enter_context(data_folder.claim(settings.data_dir))
        write_logs(settings.data_dir / "logs", settings.log_days)
        settings, key_hint = _with_key(settings)
        open_store(settings.store_location).check_writable()
        plans = [plan_pool(request) for request in settings.pools]
        taken = 0
        for plan in () if external else plans:
            check_local_fit(plan.facts.layout.ranks)
            taken += check_memory(plan, this_machine(), taken)
        database = Database(settings)
        stack.enter_context(owning(settings, database, holder, stop_at_once))
        (pools := PoolRecords(database)).configure(plans)
        for name in [name for name in os.environ if name.upper().startswith("PISSA_")]:
            del os.environ[name]  # jobs and ranks have no use for the keys

        print("Starting...", flush=True)
        stack.enter_context(embedded_ray(jobs=True))
        from pissa_serve.service.pools.coordinators import Coordinators, await_start, drain

        stack.callback(lambda: drain(pools.all(), 0 if lost else settings.drain_seconds))
        Coordinators(settings).supervise(pools.all())  # their ranks load while Serve starts
        from pissa_serve.service.hosting.deployment import deployed
        from pissa_serve.service.jobs import dispatcher

        stack.callback(dispatcher.drain, JobRecords(settings, database))
        stack.enter_context(deployed(settings, listener, external))
        for pool in [row for row in pools.all() if row.wanted and row.configured]:
            await_start(pool)
            print(f"The pool for {pool.name} is ready: {Layout(**pool.facts['layout'])}.", flush=True)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{settings.port}"
        print(
            f"Serving on {url} (the console; API docs at /docs)\nData is in {settings.data_dir}\n{key_hint}", flush=True
        )
        try:
            while True:
                signal.pause()
        except KeyboardInterrupt:
            print("Stopping...", flush=True)
    if lost:
        raise lost[0]


def _listen(host: str, port: int) -> socket.socket:
    """Also where Serve's proxy will, since that would silently share the port with another server."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InvalidRequestError(f"Cannot listen on port {port} of {host}: {reason}. See --port and --host.") from None


def _with_key(settings: Settings) -> tuple[Settings, str]:
    """The settings with the administrator's key, and a line that says where it is without showing it."""
    if settings.api_key is None:
        key = SecretStr(data_folder.administrator_key(settings.data_dir))
        path = shlex.quote(str(settings.data_dir / data_folder.KEY_FILE))
        return settings.model_copy(update={"api_key": key}), f"For clients: export PISSA_API_KEY=$(cat {path})"
    hint = "The administrator's key is the one you set."
    if not settings.api_key.get_secret_value().startswith(KEY_PREFIX):
        hint += f" The Tinker SDK accepts only keys that begin with {KEY_PREFIX}."
    return settings, hint
