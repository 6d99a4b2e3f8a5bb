"""Keeps all test traffic on loopback, and registers the shared fixtures."""

import gc
import os
from importlib.util import find_spec

import pytest
from hypothesis import settings

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_AUTO_CONNECT="0",  # a stray call would start a Ray with defaults that reach outside
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_WAIT_POLICY="PASSIVE",  # threads that spin would hold up the other tests' processes
    OPENBLAS_NUM_THREADS="1",  # and numpy's spin in every process that imports it
    PYTORCH_NVML_BASED_CUDA_CHECK="1",  # asking for a GPU must not start CUDA in the ranks' fork server
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    # PEFT imports bitsandbytes, which on some CPUs would fetch this kernel from the Hub and run it.
    LOCAL_KERNELS=f"kernels-community/quantization-bitsandbytes={os.devnull}",
    TINKER_BASE_URL="http://127.0.0.1:0",  # the SDK's default is the hosted service; fixtures put the test server here
    TINKER_TELEMETRY="0",
)
os.environ.pop("RAY_ADDRESS", None)
gc.set_threshold(50_000)  # at the default, searching the imported libraries for garbage takes a tenth of the time

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

pytest_plugins = ["tests.s3"]
# The ranks' own tests also run on a GPU machine that has none of the server's packages.
if all(map(find_spec, ("ray", "sqlalchemy", "psutil", "pydantic_settings", "httpx"))):
    pytest_plugins += ["tests.ray_cluster", "tests.postgres", "tests.pissa_server"]


def group_of(item):
    """Tests of one group run together on one worker: all that share a server, and otherwise those of a file."""
    database = item.callspec.params.get("database_kind", "") if hasattr(item, "callspec") else ""
    shared = "server" if "server" in item.fixturenames else f"{item.path.parent.name}-{item.path.stem}"
    return f"{shared}-{database}".removesuffix("-")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """The long groups go first, so that the workers end together: the shared servers', and last the actors'."""
    places, groups = {}, {}
    for index, item in enumerate(items):
        group = group_of(item)
        of_actors = item.path.is_relative_to(config.rootpath / "tests/actors")
        places[item] = ("server" not in item.fixturenames, of_actors, groups.setdefault(group, index), index)
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group))
    result = yield  # pytest reorders by parameter meanwhile
    items.sort(key=places.get)
    return result
