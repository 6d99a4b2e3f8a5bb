"""A pytest plugin that skips the tests which need more than this machine. Those for several GPUs skip themselves."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn

import pytest

FIXTURES = {"s3_bucket", "real"}
"""An S3 server, and weights from the Hub."""
FILES = {"test_real_model.py"}


def pytest_sessionstart() -> None:
    """Before the tests are imported, so that they get the replacement."""
    if find_spec("tests.second_device"):
        simulated: Any = import_module("tests.second_device")
        simulated.run_on_second_device = _skip


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in items:
        if FIXTURES.intersection(item.fixturenames) or item.path.name in FILES:
            item.add_marker(pytest.mark.skip(reason="needs the network or an S3 server"))


def _skip(*args: object, **kwargs: object) -> NoReturn:
    pytest.skip("runs on a simulated GPU")
