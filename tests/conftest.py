"""Keeps all test traffic on loopback, and registers the shared fixtures."""

import os
from importlib.util import find_spec

import pytest
from hypothesis import settings

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_WAIT_POLICY="PASSIVE",  # threads that spin would hold up the other tests' processes
    PYTORCH_NVML_BASED_CUDA_CHECK="1",  # asking for a GPU must not start CUDA in the ranks' fork server
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TINKER_BASE_URL="http://127.0.0.1:0",  # the SDK's default is the hosted service; fixtures put the test server here
    TINKER_TELEMETRY="0",
)
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

pytest_plugins = ["tests.s3"]
# The ranks' own tests also run on a GPU machine that has none of the server's packages.
if all(map(find_spec, ("ray", "sqlalchemy", "psutil", "pydantic_settings", "httpx"))):
    pytest_plugins += ["tests.ray_cluster", "tests.postgres", "tests.pissa_server"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With several workers, one gets all that needs the shared server, and the other tests stay with their file."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        item.add_marker(pytest.mark.xdist_group("server" if "server" in item.fixturenames else item.path.stem))
