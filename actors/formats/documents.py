"""The JSON files of models and artifacts."""

import json
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import ArtifactError, PissaError

Document = TypeVar("Document", bound=BaseModel)
MAX_NESTING = 64


def parse_object(data: bytes, name: str, error: type[PissaError]) -> dict[str, Any]:
    """A JSON object in any Unicode encoding, with or without a byte-order mark."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is not valid JSON: {cause}.") from None
    if not isinstance(value, dict):
        raise error(f"{name} must hold a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise error(f"{name} is nested more than {MAX_NESTING} levels deep.")


def read_document(store: ObjectStore, key: str, schema: type[Document]) -> Document:
    """One of our own versioned files. A damaged or newer one raises ArtifactError."""
    fields = parse_object(store.read(key), store.url(key), ArtifactError)
    version, known = fields.get("version"), max(get_args(schema.model_fields["version"].annotation))
    if isinstance(version, int) and version > known:
        raise ArtifactError(
            f"{store.url(key)} has format version {version}, and this release reads up to {known}. Upgrade pissa-serve."
        )
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ArtifactError(f"{store.url(key)} is damaged or not ours: {place}: {first['msg']}.") from None


def encode_object(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
