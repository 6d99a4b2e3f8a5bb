"""Runs `two_nodes.py` in namespaces of its own, from which nothing else can be reached and nothing outlives it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.deploy.nodes import HEAD, ISOLATED, PRIVATE_FOLDER
from tests.missing import missing
from tests.pissa_server import environment


def test_a_job_and_a_pool_span_two_nodes_and_outlive_one():
    if os.geteuid() or subprocess.run(f"ip -V && {' '.join(ISOLATED)} true", shell=True).returncode:
        missing("needs a second host, which takes root, `unshare` and `ip`")
    network = f"ip link set lo up && ip link add lan type bridge && ip addr add {HEAD}/24 dev lan && ip link set lan up"
    scenario = [sys.executable, "-m", "pytest", "--tb=short", Path(__file__).with_name("two_nodes.py")]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        run = subprocess.run(
            [*ISOLATED, "sh", "-c", f'{network} && {PRIVATE_FOLDER} && "$@"', "sh", *scenario],
            env=environment(TMPDIR=folder, TEST_SERVERS_HOST=HEAD, no_proxy="*"),
            capture_output=True,
            text=True,
        )
    assert run.returncode == 0, run.stdout + run.stderr
    if "1 passed" not in run.stdout:
        pytest.skip(run.stdout.splitlines()[-2])
