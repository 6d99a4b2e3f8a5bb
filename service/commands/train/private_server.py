"""A server for one command. It runs in a process of its own, which ends with that command however the command ends."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from pissa_serve.clients.errors import PissaError, StorageError, UnavailableError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.clients.sdk.client import Client
from pissa_serve.service.hosting.ports import free_port

LOOPBACK = "127.0.0.1"
STOP_SECONDS = 120
PATIENCE_SECONDS = 60
# Quotas protect tenants from one another, and here there is one. Results are collected at once.
SETTINGS = {"max_body_bytes": 2**31, "max_queued_tokens": 2**40, "max_stored_bytes": 2**60, "result_seconds": 600}


@contextmanager
def private_server(data_dir: Path, pool: PoolRequest) -> Iterator[Client]:
    """Its adapters stay in `data_dir`, for the next one."""
    port = free_port()
    url, key, log = f"http://{LOOPBACK}:{port}", secrets.token_hex(32), data_dir / "server.log"
    settings = SETTINGS | {"port": port, "data_dir": str(data_dir), "api_key": key, "pools": [pool.model_dump()]}
    try:
        data_dir.mkdir(mode=0o700, exist_ok=True)
        output = log.open("w")
    except OSError as error:
        raise StorageError(f"Cannot write to {data_dir}: {error.strerror}.") from None
    with (
        output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={name: value for name, value in os.environ.items() if not name.upper().startswith("PISSA_")},
            start_new_session=True,  # Ctrl-C must reach it only once, from here
        ) as process,
    ):
        try:
            assert process.stdin is not None
            process.stdin.write(json.dumps(settings).encode() + b"\n")
            process.stdin.flush()
            _await_ready(url, process, log)
            with Client(url, key, patience=PATIENCE_SECONDS, cancel_on_interrupt=True) as client:
                yield client
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)


def _await_ready(url: str, process: "subprocess.Popen[bytes]", log: Path) -> None:
    with httpx.Client(trust_env=False) as http:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if http.get(f"{url}/readyz").is_success:
                    return
            time.sleep(0.25)
    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise UnavailableError(f"The trainer did not start: {last_words} Its log is {log}.")


def _end_with_parent() -> None:
    """The input closes when the parent dies. Ray's reaper then ends all that this process started."""
    while os.read(0, 1):
        pass
    os._exit(1)


def _serve() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from pissa_serve.service.base.settings import load_settings
    from pissa_serve.service.hosting.server import run_server

    try:
        run_server(load_settings(None, **settings))
    except PissaError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve()
