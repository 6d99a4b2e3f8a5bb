"""Real `pissa` commands: one server that most tests share, and the means to start another."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from pissa_serve.clients import Client
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.hosting.embedded_ray import RANKS_SOCKET
from pissa_serve.service.hosting.ports import free_port
from pissa_serve.service.hosting.ray_reaper import MARK
from pissa_serve.service.records.database import Database
from tests.postgres import database_url
from tests.ray_cluster import FAIR_SHARE, eventually
from tests.tiny_models import tiny_chat_model, tiny_model

PISSA = str(Path(sys.executable).with_name("pissa"))
QUICK = {"rank": 2, "ranks": 1, "verify": False}
"""The settings of the shortest job."""
PLAIN_HTTP = {"trust_env": False, "verify": False}  # loading certificates takes longer than a request


def environment(**changes):
    """Free of this process's own Ray and of the developer's server."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PISSA_"))}
    return inherited | FAIR_SHARE | {name: str(value) for name, value in changes.items()}


def pissa(*arguments, **variables):
    """Run a command to its end."""
    command = [PISSA, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


class Command:
    """A running command, with all that it starts, orphans included."""

    def __init__(self, log, *arguments, **variables):
        self.log, self._tag = log, uuid.uuid4().hex
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [PISSA, *map(str, arguments)],
                env=environment(TEST_COMMAND=self._tag, **variables),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def processes(self, containing=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if containing in " ".join(process.cmdline()) and process.environ().get("TEST_COMMAND") == self._tag:
                    found.append(process)
        return found

    def ray_folder(self):
        return Path(self.processes("gcs_server")[0].environ()[MARK])

    @contextmanager
    def slow_ranks(self):
        """Hides the ranks' fork server. New ones then take seconds to start, in which a test can catch them."""
        address = eventually(lambda: self.processes("gcs_server") and self.ray_folder() / RANKS_SOCKET)
        with suppress(FileNotFoundError):  # there is none beside GPUs
            address.rename(address.with_suffix(".hidden"))
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                address.with_suffix(".hidden").rename(address)

    def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole process group."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.process.terminate()
            self.process.wait(60)
        finally:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Server(Command):
    """`pissa serve` with its data in `folder`, and any further arguments and variables. Use it in a `with`.

    Its database is the folder's own. On PostgreSQL it has two API replicas.
    """

    def __init__(self, folder, *arguments, port=None, database="sqlite", **variables):
        self.folder, self.data_dir, self.port = folder, folder / "data", port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        own = ("serve", "--port", self.port, "--data-dir", self.data_dir)
        self.database_url = database_url(folder, database)
        if self.database_url:
            variables = {"PISSA_DATABASE_URL": self.database_url, "PISSA_API_REPLICAS": 2} | variables
        super().__init__(folder / "server.log", *own, *arguments, **variables)
        self.variables, self._key = variables, variables.get("PISSA_API_KEY")

    def __enter__(self):
        try:
            eventually(lambda: self.process.poll() is not None or "Serving on" in self.log.read_text(), 240)
            assert self.process.poll() is None, self.log.read_text()
        except BaseException:
            self.__exit__()
            raise
        self.key = self._key or (self.data_dir / "admin.key").read_text().strip()
        self.admin = Client(self.url, self.key)
        return self

    @contextmanager
    def records(self):
        """An SQLAlchemy session on its database, whether or not it runs. It commits on leaving."""
        database = Database(Settings(data_dir=self.data_dir, database_url=self.database_url))
        try:
            with database.transaction() as session:
                yield session
        finally:
            database.engine.dispose()

    def new_key(self, tenant=None):
        return self.admin.create_key(tenant or f"tenant-{uuid.uuid4().hex[:8]}")

    def request(self, method, path, key=None, headers=None, **options):
        """A plain request, by default as the administrator. An empty key sends none."""
        key = self.key if key is None else key
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        return httpx.request(method, self.url + path, headers=headers, timeout=150, **PLAIN_HTTP, **options)

    def pissa(self, *arguments):
        return pissa(*arguments, PISSA_SERVER=self.url, PISSA_API_KEY=self.key)

    def ray_variables(self):
        """What lets another process join this server's Ray."""
        address = (self.ray_folder() / "ray_current_cluster").read_text()
        own = self.processes("gcs_server")[0].environ()
        shared = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        return {name: own[name] for name in shared} | {"RAY_ADDRESS": address}


@pytest.fixture(scope="session")
def server(tmp_path_factory, database_kind):
    """Tenants may read the tiny llama, and write below `outputs/TENANT` in the server's `folder`.

    It runs a pool for the tiny llama on one rank, and one named `chat` for `tiny_chat_model()`.
    """
    folder = tmp_path_factory.mktemp("server")
    (folder / "server.toml").write_text(
        f"allow_read = ['{tiny_model('llama')}']\n"
        f"allow_write = ['{folder}/outputs/{{tenant}}']\n"
        "max_unfinished_jobs = 4\n"
        f"[[pools]]\nmodel = '{tiny_model('llama')}'\nmicro_batch_tokens = 64\ngap_seconds = 8\n"
        f"[[pools]]\nmodel = '{tiny_chat_model()}'\nname = 'chat'\n"
    )
    with Server(folder, "--config", folder / "server.toml", database=database_kind) as running:
        yield running


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Stop the shared server after its last test: it would keep a fifth of a core busy until the session ends."""
    if "server" in item.fixturenames and nextitem and "server" not in nextitem.fixturenames:
        item._fixtureinfo.name2fixturedefs["server"][-1].finish(item._request)


@pytest.fixture
def slow_ranks(server):
    with server.slow_ranks():
        yield


@pytest.fixture(scope="session")
def finished_job(server):
    """A verified job of the tenant `alice`, and her key."""
    key = server.new_key("alice").key
    job = Client(server.url, key).submit_init(tiny_model("llama"), rank=4, tp=2, idempotency_key="first")
    job.wait(300)
    return job, key
