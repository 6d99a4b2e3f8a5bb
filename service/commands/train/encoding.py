"""Turns a chat into tokens, and marks those that the assistant says."""

import re
import tempfile
from array import array
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pissa_serve.actors.formats.source import CONFIG, resolve_source
from pissa_serve.clients.errors import InvalidRequestError, ModelError
from pissa_serve.service.commands.train.chats import Chat, Message

Spans = list[tuple[int, int]]
_MARK = "\ue000answer\ue000"


@dataclass(frozen=True, slots=True)
class Passage:
    """One sequence. It ends with its last trained token."""

    tokens: "array[int]"
    trained: bytes
    """1 for each token that counts in the loss."""


def load_tokenizer(location: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    advice = "Name a Hub id or a folder that has one with --tokenizer."
    with tempfile.TemporaryDirectory() as folder:
        if remote := location.lower().startswith("s3://"):
            if find_spec("boto3") is None or find_spec("torch") is None:
                raise ModelError(f"Reading {location} needs pissa-serve[server]. {advice}")
            source = resolve_source(location)
            for name in (CONFIG, *source.side_files):
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(source.files.read(name))
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder if remote else location, revision=revision, trust_remote_code=False
            )
        except Exception as error:  # transformers raises many kinds
            cause = str(error).strip().partition("\n")[0][:300]
            raise ModelError(f"Cannot load a tokenizer from {location}. {advice} ({cause})") from None
    # For a model without a tokenizer's files, transformers makes up one with no words.
    if not tokenizer.is_fast or set(tokenizer.encode("a 1", add_special_tokens=False)) <= {*tokenizer.all_special_ids}:
        raise ModelError(f"{location} has no tokenizer.json. {advice}")
    return tokenizer


def _clock(moment: datetime) -> str:
    """A macro in place of the function by which templates ask for the time. transformers lets no function through."""
    codes = [f"%{padding}{letter}" for padding in ("", "-") for letter in "aAbBcdDeFHIjmMpSTxXyY"]
    filters = "".join(f"|replace({code!r}, {moment.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class Encoder:
    def __init__(self, tokenizer: Any, plain: bool, today: datetime) -> None:
        """Some templates write the date. It is fixed, so that a run resumed on another day has the same tokens."""
        self._tokenizer, self.templated = tokenizer, bool(tokenizer.chat_template) and not plain
        self._template = _clock(today) + tokenizer.get_chat_template() if self.templated else None
        if not (self.templated or tokenizer.eos_token):
            raise ModelError("The tokenizer has no end-of-sequence token to end an answer with.")
        self._controls = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._control = re.compile("|".join(map(re.escape, self._controls)) or "(?!)")

    def encode(self, chat: Chat) -> list[Passage]:
        for message in chat.messages:
            if found := self._control.search(message.content):
                raise InvalidRequestError(
                    f"the text holds {found[0]!r}, which the model would read as a control token. Remove it: "
                    "the tokens that begin and end a turn are added for you."
                )
        texts = self._by_template(chat.messages) if self.templated else [self._plain(chat)]
        return [self._passage(text, spans) for text, spans in texts]

    def _by_template(self, messages: tuple[Message, ...]) -> list[tuple[str, Spans]]:
        """Each answer follows the text that the model would be given to produce it.

        Where a template rewrites earlier turns, as Qwen3's does, that takes more than one sequence.
        """
        texts: list[tuple[str, Spans]] = []
        for index in (index for index, message in enumerate(messages) if message.trained):
            prompt = self._render(messages[:index], True)
            whole = prompt + self._answer(messages[:index], messages[index], prompt)
            earlier = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
            texts.append((whole, [*earlier, (len(prompt), len(whole))]))
        return texts

    def _answer(self, history: tuple[Message, ...], message: Message, prompt: str) -> str:
        """What the model should say after `prompt`, up to its end token."""
        whole = self._render((*history, message), False)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:  # Mistral's template, for one, writes the system message only while the last turn is the user's
            lead = self._render((*history, Message(message.role, _MARK)), False).partition(_MARK)[0]
            start = len(lead if prompt[-1:].isspace() else lead.rstrip())
            answer = whole[start:] if whole.startswith(lead) else ""
        if not answer or "".join(message.content.split()) not in "".join(answer.split()):
            raise InvalidRequestError("the chat template leaves out the answer, or a part of it. Try --plain.")
        # The model stops before the line break after its end token.
        return answer.rstrip() if answer.rstrip().endswith(self._controls) else answer

    def _render(self, messages: tuple[Message, ...], prompting: bool) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        options = {"tokenize": False, "add_generation_prompt": prompting, "chat_template": self._template}
        try:
            return str(self._tokenizer.apply_chat_template(turns, **options))
        except Exception as error:  # a template is a program, though a sandboxed one
            raise InvalidRequestError(f"the model's chat template refuses this chat: {error}") from None

    def _plain(self, chat: Chat) -> tuple[str, Spans]:
        text, spans = "", []
        for message in chat.messages:
            answer = message.role == "assistant"
            if not chat.pair:
                text += f"{message.role.capitalize()}:" if not text else f"\n\n{message.role.capitalize()}:"
            elif text and not (text[-1].isspace() or message.content[:1].isspace()):
                text += "\n"
            start = len(text)
            text += " " * (not chat.pair) + message.content + self._tokenizer.eos_token * answer
            if message.trained:
                spans.append((start, len(text)))
        return text, spans

    def _passage(self, text: str, spans: Spans) -> Passage:
        """The text is encoded whole, since tokens merge across boundaries. A template writes its own first token."""
        encoded = self._tokenizer(
            text, add_special_tokens=not self.templated, return_offsets_mapping=True, verbose=False
        )
        answer = bytearray(len(text) + 1)
        for start, end in spans:
            answer[start + 1 : end + 1] = b"\1" * (end - start)
        # A token belongs to where it ends. Nothing predicts the first.
        trained = bytes([0, *(answer[end] for _, end in encoded["offset_mapping"][1:])]).rstrip(b"\0")
        if not trained:
            raise InvalidRequestError("the tokenizer leaves nothing of the answer.")
        return Passage(array("i", encoded["input_ids"][: len(trained)]), trained)
