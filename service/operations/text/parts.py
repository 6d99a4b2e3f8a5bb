"""Splits an assistant's answer into reasoning, content and tool calls, with transformers' parser, as it comes."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pissa_serve.clients.errors import PissaError

TOOL_CALLS = "tool_calls"
_REASONING = ("reasoning_content", "thinking", "reasoning")
_UP_TO_A_TAG_END = re.compile(r"[^>]*>|[^>]+")


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """JSON."""


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Splitter:
    """Where the model breaks its own format, as with a tool call that is no JSON, the rest is content as it stands."""

    def __init__(self, parser: Any, hidden: list[str], one_call: bool) -> None:
        """`hidden` are the special tokens, which the parser needs and no reader should see."""
        self._parser, self._one_call = parser, one_call
        self._hidden = "|".join(map(re.escape, hidden))
        self._unsorted = ""
        """What the parser has been given and has not yet given back."""
        self._spaces: dict[str, str] = {}
        """For each part that has begun, the white space at its end, which is dropped unless more follows."""
        self.calls = 0

    @property
    def satisfied(self) -> bool:
        return self._one_call and self.calls > 0

    def split(self, text: str, ended: bool, cut_short: bool) -> Parts:
        parts = Parts()
        # In small pieces, since a failure loses all that the parser has found in the same piece.
        for piece in [*_UP_TO_A_TAG_END.findall(text), *[None] * ended]:
            if self.satisfied:
                break
            self._unsorted += piece or ""
            if self._parser:
                self._parse(piece, cut_short, parts)
            if not self._parser:
                self._write("content", self._unsorted, parts)
                self._unsorted = ""
        return parts

    def _parse(self, piece: str | None, cut_short: bool, parts: Parts) -> None:
        """None is the end."""
        try:
            for event in self._parser.finalize()[1] if piece is None else self._parser.feed(piece):
                if event["field"] == TOOL_CALLS and piece is None and cut_short:
                    raise ValueError("the call is unfinished")
                self._take(event, parts)
        except (PissaError, MemoryError):
            raise
        except Exception:  # the template chooses the parsers, and so what they raise
            self._parser = None

    def _take(self, event: dict[str, Any], parts: Parts) -> None:
        name = "reasoning" if event["field"] in _REASONING else event["field"]
        if event["type"] == "region_chunk" and name in ("content", "reasoning"):
            self._write(name, event["text"], parts)
            self._unsorted = self._unsorted.partition(event["text"])[2]
        elif event["type"] == "region_close" and name != "content":
            if name == TOOL_CALLS:
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                calls = [_call(value["function"]) for value in values[: 1 if self._one_call else None]]
                parts.tool_calls += calls
                self.calls += len(calls)
            self._unsorted = self._unsorted.rpartition(">")[2]

    def _write(self, name: str, text: str, parts: Parts) -> None:
        text = re.sub(self._hidden, "", text)
        text = self._spaces[name] + text if name in self._spaces else text.lstrip()
        if text:
            shown = text.rstrip()
            self._spaces[name] = text[len(shown) :]
            setattr(parts, name, getattr(parts, name) + shown)


def _call(function: dict[str, Any]) -> ToolCall:
    name, arguments = function["name"], function.get("arguments", {})
    call = ToolCall(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
    "".join(call).encode()  # raises unless both are text that an answer can carry
    return call
