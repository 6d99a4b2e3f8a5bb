"""Reads JSON objects one at a time: a line each, in an array, or spread over lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, Self, TextIO

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.rows import MAX_ROW_CHARACTERS, Row, check_size, check_text, fault_at

MAX_NESTING = 100
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined have a byte-order mark on later lines too


class WrittenFloat(float):
    """An answer may be a number, and 1.50 is then not 1.5."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise InvalidRequestError(f"it has {key[:50]!r} twice.")
    return values


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=WrittenFloat, parse_constant=lambda _: None, strict=False
)


def parse_json(text: str, what: str) -> Any:
    """For JSON within a string, as tables hold lists and tool calls their arguments."""
    try:
        value, end = _decode(text := text.strip(), 0)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"{what} is not JSON ({error.msg}: character {error.pos + 1}).") from None
    return value


def json_rows(file: str, head: str, stream: TextIO) -> Iterator[Row]:
    """`head` has been read from the stream already. Only a few rows' worth of the text is held at a time."""
    text, at, size, line, count, in_array, ended = head, 0, len(head), 1, 0, False, False
    while True:
        if not ended and len(text) - at <= MAX_ROW_CHARACTERS:
            more = stream.read(2 * MAX_ROW_CHARACTERS)
            check_size(file, size := size + len(more))
            text, at, ended = text[at:] + more, 0, not more
            continue
        if at == len(text):
            break
        gap = _GAP.match(text, at)
        if gap and gap.end() > at:
            end = gap.end()
        elif text[at] == ("]" if in_array else "["):
            in_array, end = not in_array, at + 1
        else:
            count += 1
            place = f"row {count} (line {line})" if in_array else f"line {line}"
            values, end = _row(file, place, text, at)
            yield Row(file, place, values)
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise fault_at(file, f"line {line}", "the array is never closed. The file may have been cut short.")


def _row(file: str, place: str, text: str, start: int) -> tuple[dict[str, Any], int]:
    try:
        value, end = _decode(text, start)
    except json.JSONDecodeError as error:
        unclosed = error.msg.startswith("Unterminated")
        check_text(file, place, text[start : len(text) if unclosed else error.pos + 1])
        near = text[max(start, error.pos - 20) : error.pos + 20]
        cause = f"not JSON ({error.msg}, near {near!r}). Each row must be one whole object, without comments."
        raise fault_at(file, place, cause) from None
    except InvalidRequestError as error:
        raise fault_at(file, place, error) from None
    check_text(file, place, text[start:end])
    if not isinstance(value, dict):
        raise fault_at(file, place, 'this is not an object, such as {"prompt": …, "answer": …}.')
    return value, end


def _decode(text: str, start: int) -> tuple[Any, int]:
    too_deep = f"it is nested more than {MAX_NESTING} deep."
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise InvalidRequestError(too_deep) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise InvalidRequestError("a number has thousands of digits. Put it in quotes.") from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return value, end
    raise InvalidRequestError(too_deep)
