"""Forks CPU ranks from one process that has imported Ray, torch and Megatron, which takes a rank seconds.

Ray starts `stand_in.py` in place of Python. That hands its command line over, and a fork becomes the Ray worker: it is
the process that Ray knows, measures and kills. GPU ranks start afresh, since importing Megatron may start CUDA.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

SOCKET = "ranks.sock"
EXECUTABLE = "RAY_PISSA_RANK_EXECUTABLE"
"""A variable that holds `executable(folder)` in the processes of a Ray that has a fork server."""
PRELOADED = (
    "ray._private.workers.default_worker",
    "pissa_serve.actors.launch.rank_actor",
    "pissa_serve.actors.pissa.worker",
    "pissa_serve.actors.training.trainer",
)


def executable(folder: Path) -> str:
    """The command that Ray runs for a rank."""
    stand_in = Path(__file__).with_name("stand_in.py")
    return shlex.join([sys.executable, "-I", "-S", str(stand_in), str(folder / SOCKET)])


def start_fork_server(folder: Path) -> "subprocess.Popen[bytes]":
    """It takes requests at once, and answers when it has loaded. Whoever can enter `folder` can run code through it."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / SOCKET))
        listener.listen(socket.SOMAXCONN)
        with (folder / "fork-server.log").open("w") as log:
            command = [sys.executable, "-P", "-m", __name__]
            return subprocess.Popen(command, stdin=listener.fileno(), stdout=log, stderr=log, start_new_session=True)


def _preload() -> None:
    gc.disable()  # the imports make many lasting objects, and a search for garbage would unshare their pages
    import ray
    import torch

    if torch.cuda.is_available():
        sys.exit("torch has found a GPU, so ranks start afresh.")
    for name in PRELOADED:
        importlib.import_module(name)
    ray._raylet.setproctitle("pissa fork server")  # the first call must come before the environment is replaced
    gc.freeze()
    gc.enable()


def _next_fork(listener: socket.socket) -> socket.socket:
    """Returns only in a fork, with the connection to its stand-in."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel clears ended forks away
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)  # Ray ends a worker's whole process group
            return connection
        connection.close()


def _take_over(connection: socket.socket) -> None:
    """Take the stand-in's streams, folder, environment and arguments, and from then on die with it."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile("rb") as file:
        folder, environment, sys.argv = json.loads(file.readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # The stand-in sends nothing more, so the next event is its end. The kernel then kills even a stopped process.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.sendall(b"!")  # fails if it has ended already


def main() -> None:
    _preload()
    import numpy
    import torch

    with socket.socket(fileno=os.dup(0)) as listener:
        connection = _next_fork(listener)
    _take_over(connection)
    connection.detach()  # it stays open for as long as this process lives
    torch.seed()  # or all forks would draw the same numbers
    numpy.random.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
