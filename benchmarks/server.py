"""A real `pissa serve` with one pool, for the benchmarks that go over HTTP."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pissa_serve.clients import Client
from tests.pissa_server import Server


@contextmanager
def running_server(model: str, dtype: str, *arguments: str) -> Iterator[Client]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "--model", model, "--dtype", dtype, *arguments) as server,
    ):
        yield server.admin
