"""Reasoning that is written into a message's text, between `<think>` and `</think>`."""

import re
from dataclasses import replace

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.examples import Message

OPEN, CLOSE = "<think>", "</think>"


def apart(message: Message) -> Message:
    """With the reasoning that its text begins with moved to its own field."""
    text = message.content.lstrip()
    if message.role != "assistant" or message.reasoning or not (text.startswith(OPEN) and CLOSE in text):
        return message
    reasoning, _, content = text.removeprefix(OPEN).partition(CLOSE)
    return replace(message, reasoning=reasoning.strip(), content=content.lstrip())


def once(message: Message) -> Message:
    """Reasoning in a field of its own may have the tags around it, or be repeated in the text."""
    if not message.reasoning:
        return message
    own = message.reasoning
    if own.rstrip().endswith(CLOSE):
        own = own.strip().removeprefix(OPEN).removesuffix(CLOSE).strip()
    split = apart(replace(message, reasoning=""))
    if split.reasoning not in ("", own.strip()):
        raise InvalidRequestError(f"an answer has reasoning in a field, and other reasoning after {OPEN} in its text.")
    return replace(split, reasoning=own)


def inline(message: Message) -> str:
    """Its text, with the reasoning of its own field before it."""
    return f"{OPEN}\n{message.reasoning}\n{CLOSE}\n\n{message.content}" if message.reasoning else message.content


def is_open(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN)


def closing(prompt: str, reasoning: str) -> str:
    """The rest of the reasoning that `prompt` has opened, with line breaks if the prompt has one."""
    return f"{reasoning}\n{CLOSE}\n\n" if prompt.endswith("\n") else f"{reasoning}{CLOSE}"


def pieces(message: Message) -> list[str]:
    """What a template must keep of it. The tags and the white space are the template's affair."""
    return [message.reasoning, *re.split(f"{OPEN}|{CLOSE}", message.content)]
