"""`stand_in.py SOCKET SCRIPT ARGUMENT...` has the fork server run a script, and lives as long as that does.

Without a fork server it runs the script itself. It imports only the standard library, to start quickly.
"""

import json
import os
import socket
import sys


def main(address: str, *command: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            socket.send_fds(connection, [b"!"], [0, 1, 2])
            connection.sendall(json.dumps([os.getcwd(), dict(os.environ), command]).encode() + b"\n")  # noqa: PTH109
            forked = connection.recv(1)
        except OSError:
            forked = b""
        if forked:
            connection.recv(1)  # returns when the fork has ended
            return
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
