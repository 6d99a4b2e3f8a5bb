import pytest

from pissa_serve.clients import Client


@pytest.fixture
def tenant(server):
    """A new tenant's key on the shared server."""
    return server.new_key()


@pytest.fixture
def client(server, tenant):
    with Client(server.url, tenant.key) as connected:
        yield connected
