"""Text, token ids or a chat, as the prompt of a sample."""

import inspect
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from pissa_serve.clients.errors import InvalidRequestError, ModelError, PissaError
from pissa_serve.service.operations.text.decoding import Decoder, StopStrings
from pissa_serve.service.operations.text.parts import TOOL_CALLS, Splitter
from pissa_serve.service.operations.text.reading import Reader
from pissa_serve.service.operations.text.tokenizer import ModelText, first_line


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    """As chat templates take them, except that a tool call's arguments are still JSON."""
    tools: list[dict[str, Any]]
    one_call: bool
    """Whether an answer ends with its first tool call."""
    reasoning_effort: str | None
    variables: dict[str, Any]
    """For the template."""


class Echo(NamedTuple):
    text: str
    offsets: list[int]
    """Where each token begins."""


class Prompt(NamedTuple):
    tokens: list[int]
    stop: tuple[int, ...]
    """What ends a sample besides the model's own end-of-sequence tokens."""
    reader: bytes
    echo: Echo | None = None


def prepare(model: ModelText, given: str | list[int] | Chat, stop: Sequence[str], echo: bool) -> Prompt:
    if isinstance(given, Chat):
        return _of_chat(model, given, stop)
    if isinstance(given, str):
        model.check(given)
        encoded = model.tokenizer(given, return_offsets_mapping=True, verbose=False)
        tokens, shown = encoded["input_ids"], Echo(given, _starts(encoded["offset_mapping"])) if echo else None
        if not tokens and model.tokenizer.bos_token_id is not None:
            tokens, shown = [model.tokenizer.bos_token_id], shown and Echo(given, [0])
    else:
        if len(given) > model.max_tokens:
            raise InvalidRequestError(f"The prompt has {len(given):,} tokens. This pool takes {model.max_tokens:,}.")
        tokens, shown = given, _decoded(model, given) if echo else None
    if not tokens:
        raise InvalidRequestError("The prompt is empty, and the model has no token to begin with.")
    reader = Reader(Decoder(model, tokens), StopStrings(stop), characters=len(shown.text) if shown else 0)
    return Prompt(tokens, (), reader.packed(), shown)


def _starts(spans: Sequence[tuple[int, int]]) -> list[int]:
    """Each begins where those before it end: a tokenizer may leave a word's space out of its span."""
    starts, end = [], 0
    for _, stop in spans:
        starts.append(end)
        end = max(end, stop)
    return starts


def _decoded(model: ModelText, tokens: Sequence[int]) -> Echo:
    decoder, text, offsets = Decoder(model), "", []
    for token in tokens:
        offsets.append(len(text))
        text += decoder.take(model, token)
    return Echo(text + decoder.flush(model), offsets)


def _of_chat(model: ModelText, chat: Chat, stop: Sequence[str]) -> Prompt:
    tokenizer = model.tokenizer
    if not tokenizer.chat_template:
        raise ModelError("The model has no chat template. Send it plain text, through /v1/completions.")
    messages = [_with_parsed_arguments(message) for message in chat.messages]
    try:
        options = _template_options(tokenizer, chat) | {"add_generation_prompt": True}
        model.check(text := tokenizer.apply_chat_template(messages, tokenize=False, **options))
        # A control token that a message spells out stays text, so that it cannot end its own turn.
        tokens = tokenizer.apply_chat_template(messages, return_dict=False, sanitize_control_tokens=True, **options)
        splitter = _splitter(model, chat, text)
    except (PissaError, MemoryError):
        raise
    except Exception as error:  # a template is a program
        raise InvalidRequestError(f"The model's template refuses this chat: {first_line(error)}") from None
    if not tokens:
        raise InvalidRequestError("The model's template makes nothing of this chat.")
    ends = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
    return Prompt(tokens, ends, Reader(Decoder(model), StopStrings(stop), splitter).packed())


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    for function in (call["function"] for call in message.get("tool_calls", ())):
        try:
            function["arguments"] = json.loads(function["arguments"] or "{}")
        except (ValueError, RecursionError):
            raise InvalidRequestError(f"The arguments of a call of {function['name']!r} are not JSON.") from None
    return message


def _template_options(tokenizer: Any, chat: Chat) -> dict[str, Any]:
    """Whatever the template would ignore is refused."""
    from jinja2 import Environment

    template = tokenizer.get_chat_template(tools=chat.tools or None)
    known = {word for _, kind, word in Environment().lex(template) if kind == "name"}
    reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
    if unread := chat.variables.keys() - (known - reserved):
        raise InvalidRequestError(f"chat_template_kwargs: the model's template has no setting {min(unread)!r}.")
    if chat.tools and "tools" not in known:
        raise InvalidRequestError("tools: the model's template has no place for tools.")
    options: dict[str, Any] = {"tools": chat.tools or None}
    if chat.reasoning_effort == "none" and "enable_thinking" in known:
        options["enable_thinking"] = False
    elif chat.reasoning_effort and "reasoning_effort" in known:
        options["reasoning_effort"] = chat.reasoning_effort
    elif chat.reasoning_effort:
        only = " It can only turn reasoning off, with 'none'." * ("enable_thinking" in known)
        raise InvalidRequestError(f"reasoning_effort: the model's template has no such setting.{only}")
    return options | chat.variables


def _splitter(model: ModelText, chat: Chat, prompt: str) -> Splitter | None:
    template = model.response_template
    if chat.tools and TOOL_CALLS not in (template or {}).get("fields", ()):
        raise InvalidRequestError(
            "tools: the model's tool calls cannot be read, since its tokenizer has no response_template for them."
        )
    if template is None:
        return None
    fields = {name: field for name, field in template["fields"].items() if chat.tools or name != TOOL_CALLS}
    parser = model.tokenizer.get_response_parser(template | {"fields": fields}, prefix=prompt, tools=chat.tools)
    return Splitter(parser, list(model.special.values()), chat.one_call)
