"""`owner.json`, by which a store knows its database, and a store that is not there shows as missing."""

import os
from typing import Literal

from pydantic import Field

from pissa_serve.actors.formats.documents import read_document
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import NotFoundError, StorageError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.service.base.settings import Settings

MARKER = "owner.json"


class Marker(Answer):
    version: Literal[1] = 1
    owner: str = Field(description="The id that the database and all its copies have.")
    token: str = Field(description="New at each start. A copy of the database that missed a start has an older one.")
    database: str = Field(description="Where the database was at that start.")
    store: str = Field(description="Where the store was, free of links.")
    holder: str = Field("", description="The server's data folder or Ray cluster, which never runs two at once.")
    beat: int | None = Field(None, description="Rises while the server runs. Null once it has stopped.")


def read_marker(settings: Settings) -> Marker | None:
    try:
        return read_document(open_store(settings.store_location), MARKER, Marker)
    except NotFoundError:
        return None


def write_marker(settings: Settings, marker: Marker) -> None:
    open_store(settings.store_location).put(MARKER, marker.model_dump_json(indent=1).encode())


def check_present(settings: Settings) -> None:
    """A folder whose mount has gone looks empty, and takes writes. A bucket that has gone refuses them."""
    store = settings.store_location
    if store.startswith("/") and not os.path.isfile(f"{store}/{MARKER}"):  # noqa: PTH113 (Path's can raise)
        raise StorageError(f"The store at {store} is missing: it has no {MARKER}. Is its disk mounted?")
