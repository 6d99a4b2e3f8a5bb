"""Tests marked `records` run twice: on SQLite, and on a real PostgreSQL on loopback."""

import functools
import hashlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from pissa_serve.service.hosting.ports import free_port
from tests.missing import missing
from tests.ray_cluster import eventually
from tests.s3 import HOST

PASSWORD = f"db-{secrets.token_hex(12)}"
_cleanup, _running = ExitStack(), []


def pytest_generate_tests(metafunc):
    if "database_kind" in metafunc.fixturenames:
        kinds = ["sqlite", "postgresql"] if metafunc.definition.get_closest_marker("records") else ["sqlite"]
        metafunc.parametrize("database_kind", kinds, indirect=True, scope="session")


def pytest_unconfigure():
    _cleanup.close()


@pytest.fixture(scope="session")
def database_kind(request):
    return request.param


def database_url(folder, kind):
    """None for SQLite. Otherwise the folder's own database, which is empty when first asked for."""
    return _database(Path(folder)) if kind == "postgresql" else None


@functools.cache
def _database(folder):
    import psycopg

    name = f"test_{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"
    with closing(psycopg.connect(f"{_server()}/postgres", autocommit=True)) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{_server()}/{name}"


def find_initdb():
    debian = os.pathsep.join(map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)))
    return shutil.which("initdb") or shutil.which("initdb", path=debian)


@functools.cache
def _server():
    import psycopg

    if (initdb := find_initdb()) is None:
        missing("needs a PostgreSQL server: `initdb` was not found")
    folder = Path(_cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pissa-postgres-")))
    (folder / "password").write_text(PASSWORD)
    log = _cleanup.enter_context((folder / "log").open("w"))
    how = {"cwd": folder, "env": {"LC_ALL": "C"}, "stdout": log, "stderr": log}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root
        for path in (folder, folder / "password"):
            shutil.chown(path, "nobody")
        how |= {"user": "nobody", "group": 65534, "extra_groups": []}
    options = ["-D", "data", "-U", "pissa", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync"]
    assert subprocess.run([initdb, *options], **how).returncode == 0, (folder / "log").read_text()
    (folder / "data/pg_hba.conf").write_text("host all all samenet scram-sha-256\n")

    port = free_port()
    # A time zone other than UTC shows any code that relies on it.
    options = ["-D", "data", "-h", HOST, "-p", str(port), "-k", "", "-F", "-N", "300", "--timezone=Asia/Kolkata"]
    url = f"postgresql://pissa:{PASSWORD}@{HOST}:{port}"

    def start():
        process = _cleanup.enter_context(
            subprocess.Popen([Path(initdb).resolve().with_name("postgres"), *options], **how)
        )
        _cleanup.callback(process.send_signal, signal.SIGQUIT)
        _running[:] = process, start

        def answers():
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(psycopg.OperationalError), closing(psycopg.connect(f"{url}/postgres")):
                return True

        eventually(answers)

    start()
    return url


@contextmanager
def postgresql_stopped():
    process, start = _running
    process.send_signal(signal.SIGINT)  # which ends every connection
    process.wait(120)
    try:
        yield
    finally:
        start()


@pytest.fixture
def settings(tmp_path, database_kind):
    from pissa_serve.service.base.settings import Settings

    return Settings(data_dir=tmp_path, database_url=database_url(tmp_path, database_kind))


@pytest.fixture
def database(settings):
    """Empty but for its tables and its claim on the store."""
    from pissa_serve.service.hosting.store_claim import claim_store
    from pissa_serve.service.records.database import Database

    made = Database(settings)
    made.migrate()
    claim_store(settings, made)
    yield made
    made.engine.dispose()
