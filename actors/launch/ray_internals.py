"""Everything that relies on Ray's private code. A release of Ray may change any of it, so pyproject.toml bounds Ray.

Importing this module does not import Ray, which reads its environment when it is imported.
"""

import functools
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import Version

from pissa_serve.clients.errors import UnavailableError

NAMES = (
    "ray._private.accelerators:NvidiaGPUAcceleratorManager.get_current_node_num_accelerators",
    "ray._private.accelerators:NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids",
    "ray._private.node:Node.get_session_dir_path",
    "ray._private.node:Node.start_api_server",
    "ray._private.parameter:RayParams",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "ray._private.ray_constants:PROCESS_TYPE_DASHBOARD",
    "ray._private.ray_constants:PROCESS_TYPE_RAYLET",
    "ray._private.services:start_ray_process",
    "ray._private.utils:set_sigterm_handler",
    "ray._private.worker:global_worker.node",
    "ray._raylet:DASHBOARD_AGENT_LISTEN_PORT_NAME",
    "ray._raylet:METRICS_AGENT_PORT_NAME",
    "ray._raylet:METRICS_EXPORT_PORT_NAME",
    "ray._raylet:persist_port",
    "ray._raylet:setproctitle",
    "ray.experimental.internal_kv:_internal_kv_del",
    "ray.experimental.internal_kv:_internal_kv_get",
    "ray.experimental.internal_kv:_internal_kv_put",
)
WORDS = {
    "_common/utils.py": ("ray_current_cluster",),
    "_private/parameter.py": ("dashboard_agent_listen_port", "include_log_monitor", "no_monitor"),
    "_private/ray_constants.py": ("setup_worker.py",),
    "_private/services.py": ("--dashboard_agent_command=", "--node_id=", "--python_worker_command=", "--session_dir="),
    "_private/worker.py": ('"_node_ip_address"', '"_temp_dir"'),
    "_private/workers/default_worker.py": ("__main__",),
    "_private/workers/setup_worker.py": ("--language", "--serialized-runtime-env-context"),
    "dashboard/dashboard.py": ("--modules-to-load",),
    "serve/_private/replica.py": ("add_port_to_grpc_server(",),
}
"""By file: options, which no import can find, and names whose import would take a second."""


def check_ray() -> None:
    """Raise unless the installed Ray has all that this file uses."""
    import ray

    for name in NAMES:
        _find(name)
    for file, words in WORDS.items():
        path = Path(ray.__file__).parent / file
        text = path.read_text("utf-8") if path.exists() else ""
        for word in words:
            if word not in text:
                raise _missing(f"{word} in ray/{file}")


def start_node(address: str, folder: Path, python: list[str], *, jobs: bool, **options: Any) -> None:
    """`ray.init` of a new node, without the processes that nothing here uses. Its workers start with `python`."""
    import ray

    constants, services = _find("ray._private.ray_constants"), _find("ray._private.services")
    parameters = _find("ray._private.parameter:RayParams")
    constants.ENABLE_RAY_CLUSTER = False  # stays on loopback even if Ray was imported before the environment was set
    lean_parameters = functools.partialmethod(
        parameters.__init__,
        dashboard_agent_listen_port=0,  # on the fixed default, only the first Ray of a machine can run Ray Jobs
        no_monitor=True,  # the autoscaler
        include_log_monitor=False,
    )
    start_process = services.start_ray_process

    def start_lean(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, "--modules-to-load=JobHead,NodeHead"]  # each of its many modules is a process
        if process_type == constants.PROCESS_TYPE_RAYLET:
            command = [word.replace(_worker_option([sys.executable]), _worker_option(python)) for word in command]
            command = command if jobs else _without_dashboard_agent(command)
        return start_process(command, process_type, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(_replaced(parameters, "__init__", lean_parameters))
        stack.enter_context(_replaced(services, "start_ray_process", start_lean))
        if not jobs:
            # Even without a dashboard Ray would start its process, for the usage statistics, and wait for it.
            stack.enter_context(_replaced(_find("ray._private.node:Node"), "start_api_server", _do_nothing))
        ray.init("local", include_dashboard=jobs, _node_ip_address=address, _temp_dir=str(folder), **options)
    # Without it a Ray Job attaches to whichever Ray on this machine it finds first.
    (folder / "ray_current_cluster").write_text(ray.get_runtime_context().gcs_address)


def _without_dashboard_agent(raylet: list[str]) -> list[str]:
    """A raylet insists on the agent, which only Ray Jobs need, and waits for its ports. It gets an idle one."""
    options = dict(word.split("=", 1) for word in raylet if "=" in word)
    for port in ("DASHBOARD_AGENT_LISTEN_PORT_NAME", "METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME"):
        name, unused = _find(f"ray._raylet:{port}"), -1
        _find("ray._raylet:persist_port")(options["--session_dir"], options["--node_id"], name, unused)
    option = "--dashboard_agent_command="
    idle = subprocess.list2cmdline([sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"])
    return [option + idle if word.startswith(option) else word for word in raylet]


def _worker_option(python: list[str]) -> str:
    return f"--python_worker_command={subprocess.list2cmdline(python)} "


@contextmanager
def no_sigterm_handler() -> Iterator[None]:
    """Within this, Ray's Python code leaves SIGTERM alone."""
    with _replaced(_find("ray._private.utils"), "set_sigterm_handler", _do_nothing):
        yield


def confine_replica_listener() -> None:
    """A replica opens a gRPC port that takes pickled calls, on all interfaces and with no setting to say otherwise.

    Ray's token guards it. This also binds it to the node's own address, the only one that Serve hands out.
    """
    import ray

    bind = _find("ray.serve._private.replica:add_port_to_grpc_server")
    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    _find("ray.serve._private.replica").add_port_to_grpc_server = lambda server, _: bind(server, address)


def can_fork_workers() -> bool:
    """Before 2.61, Ray's core takes a worker's job from the environment on being imported, which is too early."""
    return Version(metadata.version("ray")).release >= (2, 61)


def import_worker() -> None:
    """Import what each of Ray's workers does."""
    _find("ray._private.workers.default_worker")


def without_setup(command: list[str]) -> list[str]:
    """A worker's command without the script that would only start it in a new Python.

    Ray leaves that script out too, but only from a command that it has not seen changed.
    """
    has_runtime_env = any(word.startswith("--serialized-runtime-env-context") for word in command)
    if not command[0].endswith("setup_worker.py") or has_runtime_env or command[1].startswith("-"):
        return command
    return [word for word in command[1:] if not word.startswith("--language=")]


def set_process_title(title: str) -> None:
    _find("ray._raylet:setproctitle")(title)


def session_folder() -> str:
    """Where the connected Ray keeps its files on this node."""
    return str(_find("ray._private.worker:global_worker.node").get_session_dir_path())


def visible_gpus() -> int:
    """The GPUs that a new node would count on this machine."""
    nvidia = "ray._private.accelerators:NvidiaGPUAcceleratorManager"
    visible = _find(f"{nvidia}.get_current_process_visible_accelerator_ids")()
    present: int = _find(f"{nvidia}.get_current_node_num_accelerators")()
    return present if visible is None else min(present, len(visible))


def put_value(namespace: str, key: str, value: bytes) -> None:
    """Into the connected cluster's key-value store."""
    _find("ray.experimental.internal_kv:_internal_kv_put")(key, value, namespace=namespace)


def get_value(namespace: str, key: str) -> bytes | None:
    value: bytes | None = _find("ray.experimental.internal_kv:_internal_kv_get")(key, namespace=namespace)
    return value


def delete_values(namespace: str, prefix: str) -> None:
    _find("ray.experimental.internal_kv:_internal_kv_del")(prefix, del_by_prefix=True, namespace=namespace)


def _find(name: str) -> Any:
    """A module, or `module:name` within one."""
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError) as error:
        raise _missing(name.replace(":", ".")) from error


def _missing(what: str) -> UnavailableError:
    import ray

    return UnavailableError(
        f"Ray {ray.__version__} has no {what}, which pissa-serve needs. `pissa doctor` names the releases that do."
    )


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
