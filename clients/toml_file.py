"""Reads the TOML files that users write: recipes and the server's configuration."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError

MAX_BYTES = 2**20


def read_settings(path: Path) -> dict[str, Any]:
    """The file's settings. Names may be spelled as flags are, with hyphens, and in any letter case."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidRequestError(f"{path} is larger than 1 MiB.")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InvalidRequestError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not valid TOML: {error}.") from None
    return _respelled(table, path)


def _respelled(table: dict[str, Any], path: Path, nested: bool = False) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for spelling, value in table.items():
        name = spelling.lower().replace("-", "_")
        if name in settings:
            raise InvalidRequestError(f"{path} sets {name} twice.")
        if isinstance(value, list) and not nested:  # such as [[pools]]
            value = [_respelled(item, path, nested=True) if isinstance(item, dict) else item for item in value]
        settings[name] = value
    return settings
