"""A port for a server that will bind it some seconds later."""

import random
import socket
from contextlib import suppress

from pissa_serve.clients.errors import UnavailableError

UNASSIGNED = range(20_000, 30_000)
"""Above Ray's worker ports, and below those that the kernel hands out, of which a starting Ray takes dozens."""


def free_port(among: range = UNASSIGNED) -> int:
    for port in random.SystemRandom().sample(among, min(len(among), 100)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise UnavailableError(f"No free port was found from {among[0]} to {among[-1]}.")
