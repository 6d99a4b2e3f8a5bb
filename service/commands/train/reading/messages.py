"""Reads messages as OpenAI, ShareGPT, TRL and their kin write them."""

import json
import re
from dataclasses import replace
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.examples import Message, ToolCall
from pissa_serve.service.commands.train.reading.fields import SWITCHES, Fields, as_list, as_object, as_text
from pissa_serve.service.commands.train.reading.rows import Cell, column_key

MAX_MESSAGES = 1000
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "tool_response", "function_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
# These take either quote. pandas writes a list as Python does, which is then refused rather than trained as text.
_WRITTEN_ROLE = re.compile(rf"""['"](role|from)['"]\s*:\s*['"]({"|".join(_ROLE_OF)})['"]""", re.IGNORECASE)
_WRITTEN_CONTENT = re.compile(r"""['"](content|value|tool_calls)['"]\s*:""", re.IGNORECASE)


def holds_messages(value: Any) -> bool:
    """As against text, which may be a list too: of parts."""
    if isinstance(value, Cell):
        bracketed = value.lstrip().startswith(("[", "{")) and value.rstrip().endswith(("]", "}"))
        return bracketed and bool(_WRITTEN_ROLE.search(value) and _WRITTEN_CONTENT.search(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(column_key(key) in ("role", "from") for key in first)


def read_messages(row: Fields, value: Any, what: str, trained: bool) -> list[Message]:
    """`trained` holds for the assistant's messages that do not say."""
    turns = as_list(value, what)
    if not 1 <= len(turns) <= MAX_MESSAGES:
        raise InvalidRequestError(f"{what} must be a list of 1 to {MAX_MESSAGES:,} messages.")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        owner = f"message {number}" if what == "the chat" else f"message {number} of {what}"
        message = _message(row.inner(as_object(turn, owner), owner), trained)
        before = messages[-1] if messages else None
        if message.role != "call":
            messages.append(message)
        elif before and before.role == "assistant" and before.trained == message.trained:
            messages[-1] = replace(before, calls=before.calls + message.calls)
        else:
            messages.append(replace(message, role="assistant"))
    return messages


def _message(fields: Fields, trained: bool) -> Message:
    owner = fields.owner
    named = as_text(fields.take(("role", "from")), f"the role of {owner}")
    if (role := _ROLE_OF.get(column_key(named))) is None:
        roles = "system, developer, user, assistant and tool"
        raise InvalidRequestError(f"{owner} has the role {named[:50]!r}. The roles are {roles}.")
    calls = as_list(fields.maybe("tool_calls", "function_call"), f"the tool_calls of {owner}")
    reasoning = fields.text(*_REASONING)
    value = (fields.maybe("content", "value") or "") if calls else fields.take(("content", "value"))
    if role == "call":
        calls, value = calls + as_list(value or None, f"the call in {owner}"), ""
    if role == "tool" and not isinstance(value, str) and not _holds_parts(value):
        value = _as_json(value, owner)
    content, thoughts = read_content(fields, value, f"the content of {owner}")
    speaks = role in ("assistant", "call")
    if not speaks and (calls or reasoning or thoughts):
        raise InvalidRequestError(f"{owner} has reasoning or tool calls, which only the assistant's messages may have.")
    message = Message(
        role,
        content,
        _is_trained(fields, speaks, trained),
        reasoning + thoughts,
        tuple(_call(fields, call, f"a tool call in {owner}") for call in calls),
        tool_name=fields.text("name") if role == "tool" else "",
        call_id=fields.text("tool_call_id"),
    )
    fields.close("a message's ")
    return message


def _is_trained(fields: Fields, speaks: bool, default: bool) -> bool:
    said = {name: fields.switch(name) for name in (*SWITCHES, "label", "loss_mask", "step_loss_mask")}
    if (masked := fields.switch("masked")) is not None:
        said["masked"] = not masked
    on, off = ([name for name, value in said.items() if value is wanted] for wanted in (True, False))
    if on and off:
        raise InvalidRequestError(f"{on[0]!r} and {off[0]!r} disagree on whether to train {fields.owner}.")
    if on and not speaks:
        raise InvalidRequestError(
            f"the {on[0]} of {fields.owner} asks to train it, but only the assistant's messages can be trained."
        )
    return speaks and not off and (bool(on) or default)


def _holds_parts(value: Any) -> bool:
    """As against a tool's result that is a list, whose items may have a type of their own."""
    kinds = (
        [str(part.get("type")) if isinstance(part, dict) else "" for part in value] if isinstance(value, list) else []
    )
    return bool(kinds) and all(kind in _TEXT_PARTS + _MEDIA_PARTS for kind in kinds)


def _as_json(value: Any, owner: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise InvalidRequestError(f"the content of {owner} is neither text nor JSON.") from None


def read_content(fields: Fields, value: Any, what: str) -> tuple[str, str]:
    """The text and the reasoning, of text or of a list of parts such as {"type": "text", "text": …}."""
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return as_text(value, what), ""
    text, reasoning = [], []
    for part in (fields.inner(each, f"a part of {what}") for each in value):
        kind = part.text("type").casefold() or "text"
        if kind in _TEXT_PARTS:
            text.append(as_text(part.take(("text", "content", "value")), part.owner))
        elif kind in _REASONING:
            reasoning.append(as_text(part.take(("text", *_REASONING)), part.owner))
        else:
            raise InvalidRequestError(f"{what} is not text: it has a part of the type {kind[:50]!r}.")
        part.close("a part's ")
    return "".join(text), "".join(reasoning)


def _call(message: Fields, value: Any, what: str) -> ToolCall:
    """Its name and arguments stand in it, or in its `function`."""
    call = message.inner(as_object(value, what), what)
    function = message.inner(as_object(call.take(["function"]), what), what) if call.has("function") else call
    if not function.has("name"):
        raise InvalidRequestError(f"{what} has no name.")
    arguments = as_object(function.maybe(*_ARGUMENTS) or {}, f"the arguments of {what}")
    found = ToolCall(function.text("name"), arguments, call.text("id"))
    call.maybe("type")  # it says only that this is a call
    for fields in (call, function):
        fields.close("a tool call's ")
    return found


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """In OpenAI's form, which chat templates take."""
    tools = []
    for number, each in enumerate(as_list(value, "the column of tools"), 1):
        tool = as_object(each, f"tool {number}")
        function = as_object(tool.get("function") or tool, f"tool {number}")
        if not (isinstance(function.get("name"), str) and function["name"]):
            raise InvalidRequestError(f"tool {number} has no name.")
        if function is tool:
            function, tool = {key: item for key, item in tool.items() if (key, item) != ("type", "function")}, {}
        tools.append({"type": "function", **tool, "function": function})
    return tuple(tools)
