"""A row of any kind of file, and the limits on files."""

import re
from typing import Any, NamedTuple

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError

MAX_FILE_CHARACTERS = 2**31
MAX_ROW_CHARACTERS = 2**23
MAX_ROWS = 10**7
SURROGATE = re.compile("[\ud800-\udfff]")


class Cell(str):
    """The text of a table's cell. A table has no lists, so this may be one written as JSON."""

    __slots__ = ()


class Row(NamedTuple):
    file: str
    place: str
    """Such as "line 3"."""
    values: dict[str, Any]


def fault_at(file: str, place: str, cause: object) -> InvalidRequestError:
    return InvalidRequestError(f"{file}, {place}: {cause}")


def check_text(file: str, place: str, text: str) -> None:
    """Bytes that are not UTF-8 were decoded to surrogates, so that their place can be named."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise TooLargeError(f"{file}, {place}: it has over {MAX_ROW_CHARACTERS:,} characters.")
    if SURROGATE.search(text):
        raise fault_at(file, place, "this is not UTF-8 text. Save the file as UTF-8.")


def check_size(file: str, characters: int) -> None:
    if characters > MAX_FILE_CHARACTERS:
        raise TooLargeError(f"{file} has over {MAX_FILE_CHARACTERS:,} characters.")


def column_key(name: str) -> str:
    """`System Prompt` and `system_prompt` are one name."""
    return name.strip().casefold().replace(" ", "_").replace("-", "_")
