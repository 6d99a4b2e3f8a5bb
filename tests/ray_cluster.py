"""One embedded Ray for all tests that place ranks themselves."""

import time

import pytest

from pissa_serve.service.embedded_ray import embedded_ray


@pytest.fixture(scope="session")
def ray_cluster():
    """Ranks see the environment as it was when this fixture started."""
    with embedded_ray():
        yield


def eventually(condition, seconds=60):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def live_placement_groups():
    import ray

    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
