"""How the server and a job's driver talk: through Ray's key-value store.

So a driver needs neither the database nor a shared folder, and its command line holds only an id.
"""

from typing import Generic

from ray.experimental import internal_kv

from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.init import InitRequest, Progress
from pissa_serve.clients.schemas.problems import Model, Problem

_NAMESPACE = b"pissa_serve"


class Outcome(Answer):
    """The published files' sizes, or why there are none."""

    files: dict[str, int] | None = None
    error: Problem | None = None


class Slot(Generic[Model]):
    def __init__(self, key: str, schema: type[Model]) -> None:
        self._key, self._schema = key.encode(), schema

    def put(self, value: Model) -> None:
        internal_kv._internal_kv_put(self._key, value.model_dump_json(exclude_unset=True), namespace=_NAMESPACE)

    def get(self) -> Model | None:
        data = internal_kv._internal_kv_get(self._key, namespace=_NAMESPACE)
        return self._schema.model_validate_json(data) if data else None


class Mailbox:
    """That of one attempt at one job."""

    def __init__(self, attempt_id: str) -> None:
        self._prefix = f"{attempt_id}/"
        self.request = Slot(f"{self._prefix}request", InitRequest)
        self.progress = Slot(f"{self._prefix}progress", Progress)
        self.outcome = Slot(f"{self._prefix}outcome", Outcome)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix.encode(), del_by_prefix=True, namespace=_NAMESPACE)
