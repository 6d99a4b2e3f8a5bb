"""Ray's private code is used in one file, which refuses a Ray that lacks any of it."""

import re
from pathlib import Path

import pytest
import ray

from pissa_serve.actors.launch import ray_internals
from pissa_serve.clients.errors import UnavailableError
from pissa_serve.service.hosting.embedded_ray import embedded_ray

ROOT = Path(__file__).parents[3]
PRIVATE = re.compile(
    r"""\bray(\.\w+)*\.(_(?!_)|experimental)  # an attribute or a module
    | from\ ray[\w.]*\ import\ (\([^)]*|[^\n]*)\b(_(?!_)|experimental)
    | \b_(node_ip_address|temp_dir|system_config)=
    | setup_worker | _worker_command | _agent_command | global_worker""",
    re.VERBOSE,
)


def test_no_other_file_touches_private_names():
    files = [path for folder in ("actors", "service", "clients") for path in (ROOT / folder).rglob("*.py")]
    touching = [path.name for path in files if PRIVATE.search(path.read_text("utf-8"))]
    assert touching == ["ray_internals.py"]


def test_the_installed_ray_has_them_all():
    ray_internals.check_ray()


@pytest.mark.parametrize("address", ["", "127.0.0.1:0"])
def test_a_missing_name_is_refused_before_ray_starts_or_is_joined(monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.delattr("ray._private.services.start_ray_process")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray, "shutdown", lambda: pytest.fail("Ray was stopped"))
    message = f"Ray {ray.__version__} has no ray._private.services.start_ray_process"
    with pytest.raises(UnavailableError, match=message), embedded_ray():
        pass


def test_a_missing_option_is_refused(monkeypatch):
    monkeypatch.setitem(ray_internals.WORDS, "_private/services.py", ("--no-such-option",))
    with pytest.raises(UnavailableError, match="has no --no-such-option in ray/_private/services"):
        ray_internals.check_ray()


def test_a_replica_whose_port_cannot_be_confined_does_not_start(monkeypatch):
    monkeypatch.delattr("ray.serve._private.replica.add_port_to_grpc_server")
    with pytest.raises(UnavailableError, match=f"Ray {ray.__version__} has no .*add_port_to_grpc_server"):
        ray_internals.confine_replica_listener()
