"""Reads a JSON object that a user wrote."""

import json
from pathlib import Path
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError

MAX_BYTES = 2**28


def read_json(path: Path) -> dict[str, Any]:
    """UTF-8 or UTF-16, with or without a BOM."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidRequestError(f"{path} is larger than 256 MiB.")
        document = json.loads(data)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"{path} must hold one JSON object.")
    return document
