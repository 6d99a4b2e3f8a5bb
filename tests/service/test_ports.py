import socket

import pytest

from pissa_serve.clients.errors import UnavailableError
from pissa_serve.service.hosting.ports import free_port


def test_a_port_is_neither_taken_nor_one_that_the_kernel_hands_out():
    port = free_port()
    assert port < 32_768  # where Linux's default range begins
    with socket.create_server(("127.0.0.1", port)), pytest.raises(UnavailableError, match="No free port"):
        free_port(range(port, port + 1))
