"""The fields of a row or a message. Each is taken once, so that those that nothing has read are known."""

import datetime
import numbers
import re
from collections.abc import Collection, Sequence
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.json_rows import WrittenFloat, parse_json
from pissa_serve.service.commands.train.reading.rows import SURROGATE, column_key

MAX_UNREAD = 50
SWITCHES = ("weight", "loss", "train", "training", "trainable", "loss_weight", "sample_weight", "loss_scale")
"""True or 1 trains a row or a message, and false or 0 does not."""
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_DIGITS = {"1": True, "1.0": True, "0": False, "0.0": False}
_STEERING = re.compile(
    r"(^|_)(loss|mask(s|ed)?|weights?|train_(on|detail|eos|eot)|to_train)(_|$)"
    r"|^(labels|input_ids|advantages?|margin|learn|skip|ignore|exclude|(chosen|rejected)_(tools|images))$"
    r"|^(unmask|(should|do|is|no)_?train(able)?|(loss|sample|train)(weight|mask|scale))$"
)
_MEDIA = re.compile(r"(image|video|audio)s?|documents")


class Fields:
    def __init__(self, values: dict[str, Any], owner: str, ignored: Collection[str], unread: set[str]) -> None:
        """`unread` gathers the names that are left over, for a whole file."""
        self.owner, self._ignored, self._unread = owner, ignored, unread
        self._values: dict[str, list[Any]] = {}
        self._nulls = {column_key(name) for name, value in values.items() if value is None}
        for name, value in values.items():
            if value is not None and column_key(name) not in ignored:
                self._values.setdefault(column_key(name), []).append(value)

    def inner(self, values: dict[str, Any], owner: str) -> "Fields":
        return Fields(values, owner, self._ignored, self._unread)

    def has(self, *names: str) -> bool:
        """Whether one of them holds something. A table has an empty cell where a row lacks a column."""
        return any(not _is_empty(value) for name in names for value in self._values.get(name, ()))

    def lists(self, *names: str) -> bool:
        """Whether one of them is there, though it may be empty or null."""
        return any(name in self._values or name in self._nulls for name in names)

    def take(self, names: Sequence[str], option: str = "") -> Any:
        """The value under the one of these names that is there. Several may be, if they agree."""
        present = [name for name in names if self.has(name)] or [name for name in names if name in self._values][:1]
        advice = f" Choose one with {option}." if option else ""
        if not present:
            others = f", only {', '.join(repr(key[:50]) for key in list(self._values)[:20])}" if self._values else ""
            raise InvalidRequestError(f"{self.owner} has no {' or '.join(map(repr, names))}{others}.{advice}")
        first, *synonyms = present
        values = self._values.pop(first)
        for name in synonyms:
            if self._values.pop(name) != values:
                raise InvalidRequestError(f"{self.owner} has both {first!r} and {name!r}.{advice}")
        if len(values) > 1:
            raise InvalidRequestError(f"{self.owner} has {first!r} twice.")
        return values[0]

    def peek(self, name: str) -> Any:
        return self._values.get(name, [None])[0]

    def maybe(self, *names: str) -> Any:
        return self.take(names) if self.has(*names) else None

    def text(self, *names: str) -> str:
        return as_text(self.take(names), f"the {names[0]} of {self.owner}") if self.has(*names) else ""

    def switch(self, name: str, digits: bool = True) -> bool | None:
        if not self.has(name):
            return None
        words, word = _TRUTHS | _DIGITS if digits else _TRUTHS, str(self.take([name])).strip().casefold()
        if word not in words:
            raise InvalidRequestError(
                f"the {name} of {self.owner} is {word[:50]!r}, and only {'1 or 0, ' * digits}true or false can say "
                f"whether to train it. If it means something else, give --ignore-column {name}."
            )
        return words[word]

    def close(self, prefix: str = "") -> None:
        """Notes the fields that nothing has read, and refuses those of them that would change what is trained."""
        for name in filter(self.has, self._values):
            if _STEERING.search(name) or _MEDIA.fullmatch(name) or name in (*SWITCHES, "label"):
                raise InvalidRequestError(
                    f"{self.owner} has {name[:50]!r}, which is not supported. "
                    f"To train without it, give --ignore-column {name[:50]}."
                )
            if len(self._unread) < MAX_UNREAD:
                self._unread.add(prefix + name[:50])


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value


def is_flag(value: Any) -> bool:
    return str(value).strip().casefold() in _TRUTHS | _DIGITS


def as_text(value: Any, what: str) -> str:
    if isinstance(value, WrittenFloat):
        return value.written
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | numbers.Number | datetime.date):
        raise InvalidRequestError(f"{what} is not text.")
    if SURROGATE.search(text := str(value)):
        raise InvalidRequestError(f"{what} holds half of a surrogate pair, which is not a character.")
    return text


def unquoted(value: Any, what: str) -> Any:
    """Where a list or an object is due, a string holds it as JSON."""
    return parse_json(value, what) if isinstance(value, str) else value


def as_object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value := unquoted(value, what), dict):
        raise InvalidRequestError(f"{what} is not an object.")
    return value


def as_list(value: Any, what: str) -> list[Any]:
    """One object counts as a list of one."""
    if (value := unquoted(value, what)) is None:
        return []
    if not isinstance(value, list | dict):
        raise InvalidRequestError(f"{what} is not a list.")
    return value if isinstance(value, list) else [value]
