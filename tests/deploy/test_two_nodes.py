"""Runs `two_nodes.py` in namespaces of its own, from which nothing else can be reached and nothing outlives it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.deploy.nodes import HEAD, ISOLATED, PRIVATE_FOLDER
from tests.missing import missing
from tests.pissa_server import environment
from tests.postgres import find_initdb


def test_a_job_and_a_pool_span_two_nodes_and_outlive_one():
    if os.geteuid() or subprocess.run(f"ip -V && {' '.join(ISOLATED)} true", shell=True).returncode:
        missing("needs a second host, which takes root, `unshare` and `ip`")
    if not (shutil.which("minio") and find_initdb()):
        missing("needs the servers of MinIO and PostgreSQL")
    network = f"ip link set lo up && ip link add lan type bridge && ip addr add {HEAD}/24 dev lan && ip link set lan up"
    scenario = [sys.executable, "-m", "pytest", "--tb=short", Path(__file__).with_name("two_nodes.py")]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        run = subprocess.run(
            [*ISOLATED, "sh", "-c", f'{network} && {PRIVATE_FOLDER} && "$@"', "sh", *scenario],
            env=environment(TMPDIR=folder, TEST_SERVERS_HOST=HEAD, no_proxy="*", CI="true"),
            capture_output=True,
            text=True,
        )
    assert run.returncode == 0 and "1 passed" in run.stdout, run.stdout + run.stderr
