"""Data folders as the first release wrote them, and what an operator does with them."""

import hashlib
import shutil
from contextlib import contextmanager

from pissa_serve.service.base.settings import Settings
from pissa_serve.service.hosting import data_folder
from pissa_serve.service.hosting.ownership import owning
from pissa_serve.service.records.database import Database
from tests.recorded import FIXTURES, facts, load_records

FACTS = facts(1)


def released_folder(settings, *statements):
    shutil.copytree(FIXTURES / "v1/bucket/store", settings.store_location)
    load_records(settings, 1, settings.store_location, *statements)
    return settings


def elsewhere(settings, **changes):
    return Settings(**settings.model_dump(exclude_unset=True) | changes)


@contextmanager
def running(settings, lost=None):
    """All of a server's start and stop that concerns its data."""
    database = Database(settings)
    try:
        with data_folder.claim(settings.data_dir) as holder, owning(settings, database, holder, lost or print):
            yield database
    finally:
        database.engine.dispose()


def start(settings):
    with running(settings):
        pass


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
