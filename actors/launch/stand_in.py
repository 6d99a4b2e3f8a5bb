"""`stand_in.py SOCKET SCRIPT ARGUMENT...` has the fork server run a script, and lives as long as that does.

Without a fork server it runs the script itself. It imports only the standard library, to start quickly.
"""

import json
import os
import socket
import sys


def run_forked(address: str, command: list[str]) -> bool:
    """False if no fork took the command."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            socket.send_fds(connection, [b"!"], [0, 1, 2])
            connection.sendall(json.dumps([os.getcwd(), dict(os.environ), command]).encode() + b"\n")  # noqa: PTH109
            if not connection.recv(1):
                return False
        except OSError:
            return False
        connection.recv(1)  # returns when the fork has ended
        return True


def main(address: str, command: list[str]) -> None:
    if command[0].startswith("-") or not run_forked(address, command):  # Python's own options need a new Python
        os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
