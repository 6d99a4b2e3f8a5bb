"""Gives a chat to a chat template in the way that this template takes it.

Templates skip in silence what they do not know. So each is first tried on made-up chats, to see what it writes.
"""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from pissa_serve.clients.errors import InvalidRequestError, ModelError
from pissa_serve.service.commands.train.reading.examples import Chat, Message, ToolCall
from pissa_serve.service.commands.train.tokens import reasoning

MARK = "Zq7mark"
"""Stands for a text in a made-up chat. No template has it, and none changes it by quoting."""
THINKING_SWITCHES = ("enable_thinking", "thinking")
_OTHER_TEMPLATE = "Name a tokenizer whose template has one with --tokenizer."
ASKED = Message("user", "?")
_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}


class CallForm(NamedTuple):
    """How a template takes a message that calls a tool."""

    arguments_as_text: bool
    no_content: str | None


def _clock(moment: datetime) -> str:
    """A macro in place of the function by which templates ask for the time. transformers lets no function through."""
    codes = [f"%{padding}{letter}" for padding in ("", "-") for letter in "aAbBcdDeFHIjmMpSTxXyY"]
    filters = "".join(f"|replace({code!r}, {moment.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class Template:
    def __init__(self, tokenizer: Any, source: str, today: datetime) -> None:
        """Some templates write the date. It is fixed, so that a run resumed on another day has the same tokens."""
        self._tokenizer, self.source, self._dated = tokenizer, source, _clock(today) + source
        self._knows_developer = bool(re.search("""['"]developer['"]""", source))
        self._shapes_kept: set[object] = set()

    def render(self, chat: Chat, messages: Sequence[Message], prompting: bool) -> str:
        """These messages, with the chat's tools and settings."""
        if unknown := chat.variables.keys() - self.variables if chat.variables else None:
            raise InvalidRequestError(f"the model's chat template has no setting {min(unknown)[:50]!r}.")
        turns = [self._turn(message) for message in _linked(messages)]
        return self._apply(turns, prompting, tools=list(chat.tools) or None, **chat.variables)

    def check_context(self, chat: Chat, history: Sequence[Message]) -> None:
        """Refuses a chat if the template would leave out its tools, or a message before the answer."""
        shape = (len(chat.tools), repr(chat.variables), *((message.role, len(message.calls)) for message in history))
        if shape in self._shapes_kept:
            return
        marked, wanted = [], {f"{MARK}tool": "the tools"} if chat.tools else {}
        for number, message in enumerate(history):
            mark = f"{MARK}{number}x"
            calls = tuple(replace(call, name=f"{mark}{index}x") for index, call in enumerate(message.calls))
            marked.append(replace(message, content="" if calls else mark, reasoning="", calls=calls))
            wanted |= {call.name: "this tool call" for call in calls} or {mark: f"this {message.role}'s message"}
        tools = tuple(tool | {"function": tool["function"] | {"name": f"{MARK}tool"}} for tool in chat.tools)
        text = self.render(replace(chat, tools=tools), marked, True)
        for mark, what in wanted.items():
            if mark not in text:
                raise InvalidRequestError(f"the model's chat template has no place for {what}. {_OTHER_TEMPLATE}")
        self._shapes_kept.add(shape)

    @cached_property
    def variables(self) -> set[str]:
        """The names that it may be given a value for."""
        from jinja2 import Environment, TemplateError

        try:
            names = {word for _, kind, word in Environment().lex(self.source) if kind == "name"}
        except TemplateError as error:
            raise ModelError(f"The model's chat template is damaged: {error}") from None
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return names - {"messages", "conversations", *own}

    @cached_property
    def reasoning_key(self) -> str | None:
        """The field in which it looks for an answer's reasoning. Without one, reasoning is part of the text."""
        thinking = {name: True for name in THINKING_SWITCHES if name in self.variables}
        for key in ("reasoning_content", "thinking", "reasoning"):
            with suppress(InvalidRequestError):
                turns = [self._turn(ASKED), {"role": "assistant", "content": "!", key: MARK}]
                if MARK in self._apply(turns, False, **thinking):
                    return key
        return "reasoning_content" if "reasoning_content" in self.source else None  # it may do so only with tool calls

    @cached_property
    def _call_form(self) -> CallForm:
        call = ToolCall(f"{MARK}name", {"key": f"{MARK}value"}, "call00001")
        tools = [{"type": "function", "function": _TOOL}]
        for form in map(CallForm._make, product((False, True), ("", None))):
            with suppress(InvalidRequestError):
                turn = {"role": "assistant", "content": form.no_content, "tool_calls": [_call(call, form)]}
                text = self._apply([self._turn(ASKED), turn], False, tools=tools)
                if call.name in text and f"{MARK}value" in text and repr(call.arguments) not in text:
                    return form
        raise InvalidRequestError(f"the model's chat template has no place for tool calls. {_OTHER_TEMPLATE}")

    def _turn(self, message: Message) -> dict[str, Any]:
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        turn: dict[str, Any] = {"role": role, "content": reasoning.inline(message)}
        if (split := reasoning.apart(message)).reasoning and self.reasoning_key:
            turn |= {"content": split.content, self.reasoning_key: split.reasoning}
        if message.calls:
            calls = [_call(call, self._call_form) for call in message.calls]
            turn |= {"content": turn["content"] or self._call_form.no_content, "tool_calls": calls}
        if role == "tool":
            turn |= {
                key: text for key, text in (("name", message.tool_name), ("tool_call_id", message.call_id)) if text
            }
        return turn

    def _apply(self, turns: list[dict[str, Any]], prompting: bool, /, **values: Any) -> str:
        options = {"tokenize": False, "add_generation_prompt": prompting, "chat_template": self._dated}
        try:
            return str(self._tokenizer.apply_chat_template(turns, **options, **values))
        except Exception as error:  # a template is a program, though a sandboxed one
            raise InvalidRequestError(f"the model's chat template refuses this chat: {error}") from None


def _call(call: ToolCall, form: CallForm) -> dict[str, Any]:
    arguments = (
        json.dumps(call.arguments, ensure_ascii=False, default=str) if form.arguments_as_text else call.arguments
    )
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _linked(messages: Sequence[Message]) -> list[Message]:
    """Some templates need each call's id and each reply's tool. Replies that name no call answer them in order."""
    linked: list[Message] = []
    waiting: list[ToolCall] = []
    count = 0
    for message in messages:
        if message.calls:
            numbered = enumerate(message.calls, count + 1)
            waiting = [replace(call, id=call.id or f"call{number:05}") for number, call in numbered]
            message, count = replace(message, calls=tuple(waiting)), count + len(waiting)
        elif message.role == "tool" and waiting:
            call = next((each for each in waiting if each.id == message.call_id), waiting[0])
            waiting.remove(call)
            message = replace(message, call_id=message.call_id or call.id, tool_name=message.tool_name or call.name)
        linked.append(message)
    return linked
