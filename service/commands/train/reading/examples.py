"""What a row means, whichever form it was written in."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    trained: bool = False
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    call_id: str = ""
    """With `tool_name`, which call a tool's reply belongs to."""


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    pair: bool = False
    """Whether the row held just the texts of a prompt and an answer."""
    tools: tuple[dict[str, Any], ...] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""


@dataclass(frozen=True, slots=True)
class RawText:
    text: str


@dataclass(frozen=True, slots=True)
class Preference:
    chosen: Chat | RawText
    rejected: Chat | RawText


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A row that says that it is not to be trained."""

    reason: str


Example = Chat | RawText | Preference
