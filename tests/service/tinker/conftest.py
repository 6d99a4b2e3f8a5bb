"""The unmodified Tinker SDK, as a new tenant of the shared server."""

import os

import pytest

from tests.service.tinker.user import User


@pytest.fixture
def user(server, monkeypatch):
    """The variables are set too, for the clients that the SDK and the cookbook make by themselves."""
    for name in [name for name in os.environ if name.startswith("TINKER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    with User(server) as made:
        monkeypatch.setenv("TINKER_API_KEY", made.key)
        yield made
