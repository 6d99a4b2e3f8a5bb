"""Forks Ray workers from a process that has done their imports, which take each of them seconds.

Ray starts `stand_in.py` in place of Python. That hands its command line over, and a fork becomes the worker: it is
the process that Ray knows, measures and kills. Nothing is forked from a process in which torch can see a GPU.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pissa_serve.actors.launch import ray_internals

RANK_EXECUTABLE = "RAY_PISSA_RANK_EXECUTABLE"
"""A variable that holds the stand-in's command, in the processes of a Ray that forks its CPU ranks."""
INIT_MODULES = ("pissa_serve.actors.launch.rank_actor", "pissa_serve.actors.pissa.worker")
"""What every rank of an init job imports. Megatron, which takes as long again, is not among it."""
MEGATRON_INIT_MODULES = (*INIT_MODULES, "pissa_serve.actors.pissa.megatron_probe")
RANK_MODULES = (*INIT_MODULES, "pissa_serve.actors.training.trainer")


@contextmanager
def fork_server(address: Path, modules: Sequence[str]) -> Iterator[list[str]]:
    """Gives the stand-in's command, which waits for the imports. Whoever can reach `address` can run code."""
    with socket.socket(socket.AF_UNIX) as listener, address.with_suffix(".log").open("w") as log:
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)
        command = [sys.executable, "-P", "-m", __name__, *modules]
        server = subprocess.Popen(command, stdin=listener.fileno(), stdout=log, stderr=log, start_new_session=True)
    try:
        yield [sys.executable, "-I", "-S", str(Path(__file__).with_name("stand_in.py")), str(address)]
    finally:
        server.kill()
        server.wait()


def _preload(modules: Sequence[str]) -> None:
    gc.disable()  # the imports make many lasting objects, and a search for garbage would unshare their pages
    ray_internals.import_worker()
    for name in modules:
        importlib.import_module(name)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        sys.exit("torch has found a GPU. CUDA does not survive a fork, so workers start afresh.")
    # The first title must be set before the environment is replaced.
    ray_internals.set_process_title("pissa fork server")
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
        folder, environment, command = json.loads(file.readline())
    sys.argv = ray_internals.without_setup(command)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # The stand-in sends nothing more, so the next event is its end. The kernel then kills even a stopped process.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.sendall(b"!")  # fails if it has ended already


def main() -> None:
    _preload(sys.argv[1:])
    with socket.socket(fileno=os.dup(0)) as listener:
        connection = _next_fork(listener)
    _take_over(connection)
    os.set_inheritable(connection.detach(), True)  # it stays open for as long as this process lives
    for name in ("torch", "numpy.random"):
        if name in sys.modules:
            sys.modules[name].seed()  # or all forks would draw the same numbers
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
