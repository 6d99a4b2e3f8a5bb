"""Reads a JSONL file of chats, or of prompts and answers."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.service.commands.train.settings import TextColumns

MAX_FILE_CHARACTERS = 2**31
MAX_LINE_CHARACTERS = 2**23
MAX_LINES = 10**7
MAX_MESSAGES = 1000
MAX_NESTING = 100

_CHATS, _PROMPTS = ("messages", "conversations"), ("prompt", "question")
_ANSWERS = ("answer", "completion", "response")
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    trained: bool = False


@dataclass(frozen=True, slots=True)
class Chat:
    line: int
    messages: tuple[Message, ...]
    pair: bool = False
    """Whether the line held a prompt and an answer."""


def fault_at(path: Path, line: int, cause: object) -> InvalidRequestError:
    return InvalidRequestError(f"{path}, line {line}: {cause}")


def read_chats(path: Path, columns: TextColumns) -> Iterator[Chat]:
    found = False
    for number, line in _lines(path):
        try:
            chat = _chat(number, _parsed(line), columns)
        except InvalidRequestError as error:
            raise fault_at(path, number, error) from None
        found = True
        yield chat
    if not found:
        raise InvalidRequestError(f"{path} holds no examples.")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank. Files that were joined have a byte-order mark on later lines too."""
    try:
        with path.open("rb") as file:
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text, size = io.TextIOWrapper(file, "utf-16" if wide else "utf-8", "surrogateescape"), 0
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                    raise TooLargeError(f"{path}, line {number}: it has over {MAX_LINE_CHARACTERS:,} characters.")
                if (size := size + len(line)) > MAX_FILE_CHARACTERS or number > MAX_LINES:
                    raise TooLargeError(f"{path} has over {MAX_LINES:,} lines or {MAX_FILE_CHARACTERS:,} characters.")
                if _SURROGATE.search(line):
                    raise fault_at(path, number, "this is not UTF-8 text. Save the file as UTF-8.")
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
    except UnicodeError:
        raise InvalidRequestError(f"{path} begins as UTF-16 but is damaged. Save it as UTF-8.") from None
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}.") from None


class _Object(tuple[tuple[str, Any], ...]):
    """A JSON object's pairs, so that a repeated key is seen."""

    def fields(self) -> dict[str, list[Any]]:
        """Data sets write null for a column that a line lacks."""
        fields: dict[str, list[Any]] = {}
        for key, value in self:
            if value is not None:
                fields.setdefault(key.strip().casefold(), []).append(value)
        return fields


def _parsed(line: str) -> _Object:
    """Numbers stay as they were written: an answer may be one."""
    hint = "Each line must hold one whole JSON object."
    try:
        value = json.loads(line, object_pairs_hook=_Object, parse_int=str, parse_float=str, strict=False)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"not JSON ({error.msg}: column {error.colno}). {hint}") from None
    except RecursionError:
        raise InvalidRequestError(f"it is nested more than {MAX_NESTING} deep.") from None
    if not isinstance(value, _Object):
        raise InvalidRequestError(f"this is not an object. {hint}")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        items = ([item for _, item in each] if isinstance(each, _Object) else each for each in level)
        if not (level := [item for group in items for item in group if isinstance(item, _Object | list)]):
            return value
    raise InvalidRequestError(f"it is nested more than {MAX_NESTING} deep.")


def _chat(number: int, row: _Object, columns: TextColumns) -> Chat:
    fields = row.fields()
    if any(fields.get("tools", ())) or any(fields.get("functions", ())):
        raise InvalidRequestError("tools are not supported.")
    pair = bool(columns.prompt_column or columns.answer_column)
    pair = pair or not (columns.messages_column or fields.keys() & _CHATS)
    if pair:
        choices: list[tuple[str, ...]] = [(name,) for name in columns.prompt_column] or [_PROMPTS]
        parts = [_text(_take(fields, names, "--prompt-column"), "the prompt") for names in choices]
        answer = _take(fields, [columns.answer_column] if columns.answer_column else _ANSWERS, "--answer-column")
        prompt = "\n\n".join(filter(None, parts))
        messages = [Message("user", prompt), Message("assistant", _text(answer, "the answer"), trained=True)]
    else:
        turns = _take(fields, [columns.messages_column] if columns.messages_column else _CHATS, "--messages-column")
        if not isinstance(turns, list) or not 1 <= len(turns) <= MAX_MESSAGES:
            raise InvalidRequestError(f"the messages must be a list of 1 to {MAX_MESSAGES:,} objects.")
        messages = [_message(turn, f"message {index}") for index, turn in enumerate(turns, 1)]
    if "system" in fields and (system := _text(_take(fields, ["system"]), "system")):
        messages.insert(0, Message("system", system))
    if not any(message.trained for message in messages):
        raise InvalidRequestError("there is no assistant's message to train on.")
    if any(message.trained and not message.content.strip() for message in messages):
        raise InvalidRequestError("an answer is empty.")
    if messages[0].trained or (pair and not any(message.content.strip() for message in messages[:-1])):
        raise InvalidRequestError("nothing comes before the first answer.")
    return Chat(number, tuple(messages), pair)


def _message(turn: Any, what: str) -> Message:
    if not isinstance(turn, _Object):
        raise InvalidRequestError(f"{what} is not an object with a role and a content.")
    fields = turn.fields()
    for key, values in fields.items():
        if key not in ("role", "from", "content", "value", "weight") and any(values):
            raise InvalidRequestError(f"{what} has {key[:50]!r}, which is not supported.")
    named = _text(_take(fields, ("role", "from"), owner=what), f"the role of {what}")
    if (role := _ROLES.get(named.strip().casefold())) is None:
        raise InvalidRequestError(f"{what} has the role {named[:50]!r}. The roles are system, user and assistant.")
    weight = _take(fields, ["weight"], owner=what) if "weight" in fields else role == "assistant"
    if weight not in (False, "0", "0.0") and (weight not in (True, "1", "1.0") or role != "assistant"):
        raise InvalidRequestError(f"the weight of {what} must be 0, or for the assistant 1.")
    content = _text(_take(fields, ("content", "value"), owner=what), f"the content of {what}")
    return Message(role, content, weight in (True, "1", "1.0"))


def _take(fields: dict[str, list[Any]], names: Sequence[str], option: str = "", owner: str = "it") -> Any:
    """The value under the one of these names that is there. It is removed, so that none serves twice."""
    present = [key for key in (name.strip().casefold() for name in names) if key in fields]
    advice = f" Choose one with {option}." if option else ""
    if not present:
        others = f", only {', '.join(repr(key[:50]) for key in list(fields)[:20])}" if fields else ""
        raise InvalidRequestError(f"{owner} has no {' or '.join(map(repr, names))}{others}.{advice}")
    if len(present) > 1:
        raise InvalidRequestError(f"{owner} has both {present[0]!r} and {present[1]!r}.{advice}")
    if len(fields[present[0]]) > 1:
        raise InvalidRequestError(f"{owner} has {present[0]!r} twice.")
    return fields.pop(present[0])[0]


def _text(value: Any, what: str) -> str:
    """Text, or a list of parts of the form {"type": "text", "text": …}."""
    if isinstance(value, list) and all(isinstance(part, _Object) for part in value):
        parts = [part.fields().get("text", ()) for part in value]
        if all(len(part) == 1 and isinstance(part[0], str) for part in parts):
            value = "".join(part[0] for part in parts)
    if not isinstance(value, str):
        raise InvalidRequestError(f"{what} is not text.")
    if _SURROGATE.search(value):
        raise InvalidRequestError(f"{what} holds half of a surrogate pair, which is not a character.")
    return value
