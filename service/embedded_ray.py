"""Joins the cluster in RAY_ADDRESS, or starts a Ray that stays on this machine."""

import functools
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from pissa_serve.actors.machine import CORES_RESOURCE, logical_cpus, usable_cores
from pissa_serve.clients.errors import UnavailableError

OBJECT_STORE_BYTES = 256 * 2**20  # weights never pass through it
MAX_TEMP_PATH = 20  # Ray adds about 85 characters, and a socket's path holds 107
LOOPBACK = "127.0.0.1"
MARK = "STARTED_BY_PISSA_IN"


def external_address() -> str | None:
    """The cluster that the user has chosen, if any."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextmanager
def embedded_ray(*, jobs: bool = False) -> Iterator[str | None]:
    """Connect this process to Ray, and on leaving stop whatever was started. Enter it on the main thread.

    `jobs` also starts the dashboard, which serves Ray Jobs. Yields the dashboard's address, if there is one.
    """
    with ExitStack() as stack:
        address = external_address()
        dashboard = _join(address, stack) if address else _start(jobs, stack)
        yield f"http://{dashboard}" if dashboard else None


def _join(address: str, stack: ExitStack) -> str | None:
    import ray

    stack.callback(ray.shutdown)
    try:
        with _own_signals():
            context = ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UnavailableError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from error
    return context.dashboard_url


def _start(jobs: bool, stack: ExitStack) -> str | None:
    parent = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="pissa-", dir=parent if len(parent) <= MAX_TEMP_PATH else "/tmp"))
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.enter_context(_environment(_local_settings()))
    import ray
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before the environment was set
    stack.callback(_stop, folder)
    with _environment(_private_home(folder / "home")), _own_signals():
        context = ray.init(
            "local",
            num_cpus=logical_cpus(),
            resources={CORES_RESOURCE: usable_cores()},
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=jobs,
            dashboard_host=LOOPBACK,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address=LOOPBACK,
            _temp_dir=str(folder),
        )
    return context.dashboard_url if jobs else None


def _local_settings() -> dict[str, str]:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, it keeps Linux on loopback too
        "RAY_AUTH_MODE": "token",  # Ray's ports run code for whoever reaches them, other local users included
        "RAY_AUTH_TOKEN": _token(),
        "RAY_prestart_worker_first_driver": "0",  # it would start one for each logical CPU
        "RAY_enable_worker_prestart": "0",
        "SPT_NOENV": "1",  # a worker's title would overwrite the environment by which `_stop` knows it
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


def _stop(folder: Path) -> None:
    """Ray's shutdown does not wait for workers and agents, so end all that inherited this Ray's mark."""
    import ray

    ray.shutdown()
    while survivors := _processes_of(folder):
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(survivors, timeout=0.05)


def _processes_of(folder: Path) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARK) == str(folder) and process.pid != os.getpid()
    ]


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _own_signals() -> Iterator[None]:
    """Undo Ray's takeover of SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
