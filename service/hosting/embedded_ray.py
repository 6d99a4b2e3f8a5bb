"""Joins the cluster in RAY_ADDRESS, or starts a Ray that stays on this machine."""

import functools
import logging
import os
import secrets
import shlex
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pissa_serve.actors.launch import ray_internals
from pissa_serve.actors.launch.fork_server import RANK_EXECUTABLE, RANK_MODULES, fork_server
from pissa_serve.actors.launch.machine import CORES_RESOURCE, local_gpus, logical_cpus, usable_cores
from pissa_serve.clients.errors import UnavailableError
from pissa_serve.service.hosting.ray_reaper import MARK, start_reaper

OBJECT_STORE_BYTES = 256 * 2**20  # weights never pass through it
MAX_TEMP_PATH = 20  # Ray adds about 85 characters, and a socket's path holds 107
LOOPBACK = "127.0.0.1"
RANKS_SOCKET = "ranks.sock"
SERVICE_MODULES = ("pissa_serve.service.http.app",)
"""What a server's workers import, other than its ranks. Not `ray.serve`, whose import starts threads."""
# Ray's own metrics and task records, unread here, and its quickest polls are a third of a server's overhead.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
PATIENT = {
    "RAY_worker_register_timeout_seconds": "600",  # the first workers wait for a fork server's imports
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # Serve would give up on a proxy that needs 15 s to start
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",  # and kill one that is slow three times in a row
}


def external_address() -> str | None:
    """The cluster that the user has chosen, if any."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextmanager
def embedded_ray(*, jobs: bool = False) -> Iterator[None]:
    """Connect this process to Ray, and on leaving stop whatever was started. Enter it on the main thread.

    `jobs` also starts the dashboard, which serves Ray Jobs. Ray's processes die with this one, however it ends.
    """
    with prepared_ray(jobs=jobs) as connect:
        connect()
        yield


@contextmanager
def prepared_ray(*, jobs: bool = False, rank_modules: Sequence[str] = RANK_MODULES) -> Iterator[Callable[[], None]]:
    """`embedded_ray` in two steps: it gives the function that connects. Meanwhile `rank_modules` are imported."""
    with ExitStack() as stack:
        if address := external_address():
            yield functools.partial(_join, address, stack)
            return
        parent = tempfile.gettempdir()
        folder = Path(tempfile.mkdtemp(prefix="pissa-", dir=parent if len(parent) <= MAX_TEMP_PATH else "/tmp"))
        stack.enter_context(start_reaper(folder))
        stack.enter_context(_environment(_local_settings()))
        home = _private_home(folder / "home")
        python = _start_fork_servers(folder, home, jobs, rank_modules, stack)
        yield functools.partial(_start, folder, home, jobs, python, stack)


def _join(address: str, stack: ExitStack) -> None:
    import ray

    ray_internals.check_ray()
    stack.callback(ray.shutdown)
    try:
        with _own_signals():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UnavailableError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from error


def _start_fork_servers(
    folder: Path, home: Mapping[str, str], jobs: bool, rank_modules: Sequence[str], stack: ExitStack
) -> list[str]:
    """Gives the command with which Ray is to start its workers."""
    if sys.platform != "linux" or not ray_internals.can_fork_workers():
        return [sys.executable]
    with _environment(home):
        ranks = None if local_gpus() else stack.enter_context(fork_server(folder / RANKS_SOCKET, rank_modules))
        if ranks and not jobs:
            return ranks  # the other workers are too few for a fork server of their own
        workers = stack.enter_context(fork_server(folder / "workers.sock", SERVICE_MODULES if jobs else ()))
    if ranks:
        os.environ[RANK_EXECUTABLE] = shlex.join(ranks)
    return workers


def _start(folder: Path, home: Mapping[str, str], jobs: bool, python: list[str], stack: ExitStack) -> None:
    import ray

    ray_internals.check_ray()
    stack.callback(ray.shutdown)
    with _environment(home), _own_signals():
        ray_internals.start_node(
            LOOPBACK,
            folder,
            python,
            jobs=jobs,
            num_cpus=logical_cpus(),
            resources={CORES_RESOURCE: usable_cores()},
            object_store_memory=OBJECT_STORE_BYTES,
            dashboard_host=LOOPBACK,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets these, and on leaving undoes them and whatever else was set meanwhile."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _local_settings() -> dict[str, str]:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **{name: value for name, value in (QUIET | PATIENT).items() if name not in os.environ},
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, it keeps Linux on loopback too
        "RAY_AUTH_MODE": "token",  # Ray's ports run code for whoever reaches them, other local users included
        "RAY_AUTH_TOKEN": _token(),
        "RAY_prestart_worker_first_driver": "0",  # it would start one for each logical CPU
        "RAY_enable_worker_prestart": "0",
        "SPT_NOENV": "1",  # a worker's title would overwrite the environment by which the reaper knows it
        "RAY_ADDRESS": "",
        "RAY_API_SERVER_ADDRESS": "",
        "no_proxy": ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK))),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }


@functools.cache
def _token() -> str:
    """One for the life of the process, since Ray reads it once."""
    return secrets.token_hex(32)


def _private_home(home: Path) -> dict[str, str]:
    """A HOME for Ray's processes, from which ranks still find the user's packages, caches and credentials."""
    user = Path.home()
    home.mkdir()
    # Without this file the dashboard asks the clouds' metadata addresses where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in (".aws", ".netrc", ".pgpass", ".postgresql"):
        (home / name).symlink_to(user / name)
    with_tilde = {
        name: os.path.expanduser(value)  # noqa: PTH111 (Path would raise for an unknown user)
        for name, value in os.environ.items()
        if name.startswith(("HF_", "AWS_")) and value.startswith("~")
    }
    return with_tilde | {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(user / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
        MARK: str(home.parent),
    }


@contextmanager
def _own_signals() -> Iterator[None]:
    """Keep SIGTERM ours. Ray takes it over twice as it starts: in Python, and in C++ to print a stack."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with ray_internals.no_sigterm_handler():
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
