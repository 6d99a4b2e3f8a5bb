"""One embedded Ray for all tests that place ranks themselves."""

import os
import time
from unittest.mock import patch

import pytest

from pissa_serve.service.hosting.embedded_ray import embedded_ray

FAIR_SHARE = {"RAY_worker_niceness": "0"}
"""By default Ray's workers give way to every other process, such as those of the tests that run beside them."""


@pytest.fixture(scope="session")
def ray_cluster():
    """Ranks see the environment as it was when this fixture started."""
    with patch.dict(os.environ, FAIR_SHARE), embedded_ray():
        yield


def eventually(condition, seconds=60):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value


def live_placement_groups():
    import ray

    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
