"""Checks what the settings name: the data folder, the store, the database and the pools' models."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pissa_serve.actors.launch.machine import check_local_fit
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import PissaError, StorageError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.memory.hardware import this_machine
from pissa_serve.service.base.memory.refusal import check_memory
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import Settings, load_settings
from pissa_serve.service.commands.doctor.finding import Finding
from pissa_serve.service.hosting.embedded_ray import external_address
from pissa_serve.service.records.database import Database

LOW_DISK_BYTES = 5 * 2**30
_FOLDER = "Choose a folder that this account may write to."
_BUCKET = "Create the bucket, and check AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_DATABASE = "Check that the database exists and takes connections from here, and that this release is not older."
_POOL = "Correct the pool's model or layout. A gated Hub model needs HF_TOKEN."


def resources(config: Path | None, data_dir: Path | None) -> Iterator[Finding]:
    try:
        settings = load_settings(config, data_dir=data_dir)
    except PissaError as error:
        yield Finding("problem", "Settings", redact(str(error)), "Correct it in the file or in its PISSA_* variable.")
        return
    store = settings.store_location
    yield (folder := _judged("Data folder", partial(_data_folder, settings.data_dir), _FOLDER))
    if folder.verdict == "ok" and (free := shutil.disk_usage(_existing(settings.data_dir)).free) < LOW_DISK_BYTES:
        yield Finding("warning", "Disk", f"Only {free / 2**30:.1f} GiB are free.", "Free some, or move data_dir.")
    yield _judged("Store", partial(_store, store), _BUCKET if store.startswith("s3://") else _FOLDER)
    yield _judged("Database", partial(_database, settings), _DATABASE)
    if external_address() and not (settings.database_url and settings.store):
        remedy = "If it has several machines, set database_url to PostgreSQL and store to a place that all reach."
        yield Finding("warning", "Cluster", "RAY_ADDRESS is set, and some data stays in the data folder.", remedy)
    taken: list[int] = []
    for pool in settings.pools:
        yield _judged(f"Pool {pool.name or pool.model}", partial(_pool, pool, taken), _POOL)


def _judged(subject: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding("ok", subject, check())
    except PissaError as error:
        return Finding("problem", subject, redact(" ".join(str(error).split())), remedy)


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 (Path may raise)


def _data_folder(folder: Path) -> str:
    """It creates nothing, so that a check as another user leaves no folder that the server cannot use."""
    if not (nearest := _existing(folder)).is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise StorageError(f"Cannot write in {nearest}.")
    return f"{folder} {'is writable' if nearest == folder else 'will be created'}."


def _store(location: str) -> str:
    if not location.startswith("s3://"):
        return _data_folder(Path(location))
    open_store(location).check_writable()
    return f"{location} is writable."


def _database(settings: Settings) -> str:
    database = Database(settings)
    url = database.engine.url
    if url.get_backend_name() == "sqlite" and not os.path.exists(url.database or ""):  # noqa: PTH110
        return f"SQLite. {_data_folder(Path(url.database or ''))}"
    state = "is up to date" if database.is_current() else "will be migrated at the next start"
    return f"{url.database} on {'SQLite' if url.get_backend_name() == 'sqlite' else 'PostgreSQL'} {state}."


def _pool(request: PoolRequest, taken: list[int]) -> str:
    """`taken` is the host memory of the pools before it, and gains this one's."""
    plan = plan_pool(request)
    if not external_address():
        check_local_fit(plan.facts.layout.ranks)
        taken.append(check_memory(plan, this_machine(), sum(taken)))
    return f"{plan.facts.model_type}, {plan.facts.layout}."
