"""How the server and a job's driver talk: through Ray's key-value store.

So a driver needs neither the database nor a shared folder, and its command line holds only an id.
"""

from datetime import datetime
from typing import Generic

from pissa_serve.actors.launch.ray_internals import delete_values, get_value, put_value
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.init import InitRequest, Progress
from pissa_serve.clients.schemas.problems import Model, Problem

_NAMESPACE = "pissa_serve"


class Outcome(Answer):
    """The published files' sizes, or why there are none."""

    files: dict[str, int] | None = None
    created: datetime | None = None
    """The time in the manifest."""
    error: Problem | None = None


class MailSlot(Generic[Model]):
    def __init__(self, key: str, schema: type[Model]) -> None:
        self._key, self._schema = key, schema

    def put(self, value: Model) -> None:
        put_value(_NAMESPACE, self._key, value.model_dump_json(exclude_unset=True).encode())

    def get(self) -> Model | None:
        data = get_value(_NAMESPACE, self._key)
        return self._schema.model_validate_json(data) if data else None


class Mailbox:
    """That of one attempt at one job."""

    def __init__(self, attempt_id: str) -> None:
        self._prefix = f"{attempt_id}/"
        self.request = MailSlot(f"{self._prefix}request", InitRequest)
        self.progress = MailSlot(f"{self._prefix}progress", Progress)
        self.outcome = MailSlot(f"{self._prefix}outcome", Outcome)

    def clear(self) -> None:
        delete_values(_NAMESPACE, self._prefix)
