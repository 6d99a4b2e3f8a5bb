"""A real S3 server (MinIO) for the whole test run, and a proxy that makes it misbehave."""

import http.client
import os
import secrets
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pissa_serve.service.hosting.ports import free_port
from tests.missing import missing

HOST = os.environ.get("TEST_SERVERS_HOST", "127.0.0.1")
"""Another than loopback only inside the two-node test's own network namespace."""
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"

PORT = free_port(range(30_000, 32_768))  # a range of its own, since it may be bound only minutes later
# Set on import, before any test starts a process, so that ranks and servers find the same store and never AWS.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(
    AWS_ENDPOINT_URL=f"http://{HOST}:{PORT}",
    AWS_ACCESS_KEY_ID=ACCESS_KEY,
    AWS_SECRET_ACCESS_KEY=SECRET_KEY,
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)


@pytest.fixture(scope="session")
def s3_client(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as client:
        yield client


@contextmanager
def running_minio(folder):
    """Starts the server, and gives a plain boto3 client for it."""
    if (program := shutil.which("minio")) is None:
        missing("needs a MinIO server: `minio` is not on PATH")
    import boto3

    settings = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [program, "server", "--quiet", "--address", f"{HOST}:{PORT}", str(folder / "data")]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=settings, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 60
            while not _ready():
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)
            yield boto3.Session().client("s3", endpoint_url=f"http://{HOST}:{PORT}")
        finally:
            server.kill()


def _ready():
    connection = http.client.HTTPConnection(HOST, PORT, timeout=5)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@pytest.fixture
def s3_bucket(s3_client):
    """The `s3://` URL of a new, empty bucket."""
    name = f"test-{secrets.token_hex(6)}"
    s3_client.create_bucket(Bucket=name)
    return f"s3://{name}"


def unfinished_uploads(s3_client, url, keys):
    """Those of the keys below `url` that have a multipart upload open."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    paths = {key: f"{prefix}/{key}".lstrip("/") for key in keys}
    return [key for key in keys if s3_client.list_multipart_uploads(Bucket=bucket, Prefix=paths[key]).get("Uploads")]


REFUSALS = {"403": "AccessDenied", "409": "ConditionalRequestConflict", "503": "503", "507": "XMinioStorageFull"}


class FaultProxy(ThreadingHTTPServer):
    """Passes requests on to MinIO. `fault(method, path)` may return a way to spoil one:

    One of `REFUSALS`; or "stall" never answers, "cut" sends half the body, and "lost" does it but drops the answer.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.fault = lambda method, path: None
        self.requests = []
        self.variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}", "AWS_MAX_ATTEMPTS": "2"}
        self.closing = threading.Event()

    def spoil(self, fault, method, text="", times=1):
        """Spoil the next `times` requests of this method whose path has the text."""
        left = iter(range(times))
        self.fault = lambda m, path: fault if m == method and text in path and next(left, None) is not None else None

    def handle_error(self, request, client_address):
        """Clients hang up on spoiled requests."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = fault is not None
        if fault == "stall":
            self.server.closing.wait()
            return
        if fault in REFUSALS:
            body = f"<Error><Code>{REFUSALS[fault]}</Code><Message>The proxy refuses</Message></Error>".encode()
            self.send_response_only(int(fault))
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))
            return
        upstream = http.client.HTTPConnection(HOST, PORT)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        if fault == "lost":
            return
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", answer.getheader("Content-Length", str(len(content))))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward

    def log_message(self, *_):
        pass


@contextmanager
def fault_proxy():
    with FaultProxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()


@pytest.fixture
def s3_proxy(s3_client, monkeypatch):
    """Sends the traffic of stores opened from now on through a FaultProxy, with two attempts a request."""
    with fault_proxy() as proxy:
        for name, value in proxy.variables.items():
            monkeypatch.setenv(name, value)
        yield proxy
