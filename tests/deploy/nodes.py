"""Ray nodes as an operator starts them, each with a network stack, processes and a data folder of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.ray_cluster import eventually

HEAD = "192.0.2.1"
ISOLATED = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
PRIVATE_FOLDER = 'mount -t tmpfs node "$TMPDIR" && mount -t tmpfs node /dev/shm'
PROGRAMS = Path(sys.executable).parent
# Without the file in HOME, Ray's dashboard asks the clouds' metadata addresses where it runs.
_START = 'echo "{}" >"$HOME/ray_bootstrap_config.yaml" && cd "$HOME" && exec "$@"'
# Even when told its address, `ray start` would look up its route to a public DNS server.
_RAY = "import ray.scripts.scripts as cli; cli.services.node_ip_address_from_perspective = lambda _: {!r}; cli.main()"


def node_environment(**variables):
    """The defaults for a cluster, but for how soon a silent node counts as dead."""
    local = ("GLOO_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    inherited = {name: value for name, value in os.environ.items() if name not in local}
    quick = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
    quick |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
    return inherited | quick | token | {"HOME": tempfile.gettempdir()} | variables


def _ray_start(address, *options):
    size = ["--num-cpus=3", f"--object-store-memory={2**27}"]
    return [
        sys.executable,
        "-c",
        _RAY.format(address),
        "start",
        "--block",
        f"--node-ip-address={address}",
        *size,
        *options,
    ]


def start_head(env):
    """In this process's namespaces."""
    command = _ray_start(HEAD, "--head", "--dashboard-host=0.0.0.0", "--disable-usage-stats")
    return subprocess.Popen(["sh", "-c", _START, "sh", *command], env=env)


def start_worker(number, env):
    """Killing the process that this returns ends the whole node at once, as a power cut would."""
    address = f"192.0.2.{number}"
    network = f"read _ && ip link set lo up && ip addr add {address}/24 dev eth0 && ip link set eth0 up"
    command = ["sh", "-c", f"{network} && {PRIVATE_FOLDER} && {_START}", "sh"]
    node = subprocess.Popen(
        [*ISOLATED, *command, *_ray_start(address, f"--address={HEAD}:6379")], env=env, stdin=subprocess.PIPE
    )
    eventually(lambda: Path(f"/proc/{node.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
    cable = f"ip link add n{number} master lan up type veth peer name eth0 netns {node.pid}"
    subprocess.run(cable.split(), check=True)
    node.stdin.write(b"\n")
    node.stdin.close()
    return node, address
