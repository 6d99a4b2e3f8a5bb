"""The unmodified Tinker SDK, as a new tenant of the shared server."""

import functools
import logging
import os

import pytest
import tinker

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


@pytest.fixture
def cookbook(user, monkeypatch):
    """Keeps tinker-cookbook on this machine, and undoes what it does to the whole process."""
    # Its trainers fetch prices from an address that is bound as a default argument, so the constant is no handle.
    monkeypatch.setattr("tinker_cookbook.utils.cost_estimation._download_pricing", lambda *_: [])
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    # The SDK keeps the first key that it has read from the environment for all later RestClients.
    monkeypatch.setattr(tinker, "RestClient", functools.partial(tinker.RestClient, api_key=user.key))
    opened, original = [], tinker.ServiceClient
    monkeypatch.setattr(tinker, "ServiceClient", lambda **options: opened.append(original(**options)) or opened[-1])
    yield
    for service in opened:  # an open one sends heartbeats for as long as the process lives
        service.close("success").result()
