"""Turns an example into tokens, and marks those that are trained."""

import re
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError, ModelError
from pissa_serve.service.commands.train.reading.examples import Chat, Example, Preference, RawText
from pissa_serve.service.commands.train.reading.rows import SURROGATE
from pissa_serve.service.commands.train.tokens import plain, reasoning
from pissa_serve.service.commands.train.tokens.answers import Answers, Spans
from pissa_serve.service.commands.train.tokens.template import Template


@dataclass(frozen=True, slots=True)
class Passage:
    """One sequence. It ends with its last trained token."""

    tokens: "array[int]"
    trained: bytes
    """1 for each token that counts in the loss."""


class Encoder:
    def __init__(self, tokenizer: Any, plain: bool, today: datetime, allow_special: bool = False) -> None:
        self.tokenizer, self.templated = tokenizer, bool(tokenizer.chat_template) and not plain
        self._today, self._allow_special = today, allow_special
        self._controls = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._control = _any_of({*self._controls} - {reasoning.OPEN, reasoning.CLOSE})
        self._answers: dict[bool, Answers] = {}
        self._plain_forms: set[str] = set()
        self.ends: set[int] = set()
        """The tokens that the answers so far end with."""

    def encode(self, example: Example) -> list[Passage]:
        """Of a preference pair: the chosen sequence, then the rejected one."""
        if isinstance(example, Preference):
            passages = self.encode(example.chosen) + self.encode(example.rejected)
            if len(passages) > 2:
                raise InvalidRequestError(
                    "a side of the pair has several answers, and this chat template cannot hold them in one sequence."
                )
            return passages
        self._check_texts(example)
        if isinstance(example, RawText):
            text = example.text.removesuffix(self._eos) + self._eos
            has_first = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
            return [self._passage(text, [(0, len(text))], add_first=not has_first)]
        example = replace(example, messages=tuple(map(reasoning.once, example.messages)))
        if self.templated:  # a template writes its own first token
            return [self._passage(*each, add_first=False) for each in self._answers_for(example).texts(example)]
        self._plain_forms.add(plain.PAIR_TEMPLATE if example.pair else plain.CHAT_TEMPLATE)
        return [self._passage(*plain.plain_text(example, self._eos), add_first=True)]

    @property
    def new_template(self) -> str | None:
        """For a model that was trained in a plain form: what prompts it in that form. Of the two, chats win."""
        if not self._plain_forms:
            return None
        first = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        form = plain.CHAT_TEMPLATE if plain.CHAT_TEMPLATE in self._plain_forms else plain.PAIR_TEMPLATE
        return "{{- bos_token }}" + form if first else form

    @property
    def _eos(self) -> str:
        if not self.tokenizer.eos_token:
            raise ModelError("The tokenizer has no end-of-sequence token to end an answer with.")
        return str(self.tokenizer.eos_token)

    def _answers_for(self, chat: Chat) -> Answers:
        """A tokenizer may have a second template for chats with tools."""
        if (key := bool(chat.tools)) not in self._answers:
            source = self.tokenizer.get_chat_template(tools=list(chat.tools) or None)
            template = Template(self.tokenizer, source, self._today)
            self._answers[key] = Answers(template, self._controls, self.tokenizer.eos_token)
        return self._answers[key]

    def _check_texts(self, example: Example) -> None:
        for text in _texts_in(example):
            if SURROGATE.search(text):
                raise InvalidRequestError("it holds half of a surrogate pair, which is not a character.")
            if not self._allow_special and (found := self._control.search(text)):
                raise InvalidRequestError(
                    f"the text holds {found[0]!r}, which the model would read as a control token. If you mean that, "
                    "give --allow-special-tokens. The tokens that begin and end a turn are added for you."
                )

    def _passage(self, text: str, spans: Spans, add_first: bool) -> Passage:
        """The text is encoded whole, since tokens merge across boundaries."""
        encoded = self.tokenizer(text, add_special_tokens=add_first, return_offsets_mapping=True, verbose=False)
        answer = bytearray(len(text) + 1)
        for start, end in spans:
            answer[start + 1 : end + 1] = b"\1" * (end - start)
        # A token belongs to where it ends. Nothing predicts the first.
        trained = bytes([0, *(answer[end] for _, end in encoded["offset_mapping"][1:])]).rstrip(b"\0")
        if not trained:
            raise InvalidRequestError("the tokenizer leaves nothing of the answer.")
        tokens = encoded["input_ids"]
        self._check_round_trip(text, tokens)
        ends = {encoded.char_to_token(end - 1) for _, end in spans}
        trained = _through(trained, ends)
        self.ends.update(tokens[index] for index in ends)
        return Passage(array("i", tokens[: len(trained)]), trained)

    def _check_round_trip(self, text: str, tokens: list[int]) -> None:
        """A tokenizer may compose characters and change the amount of white space. It may not lose words or gaps."""
        decoded = self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
        if text in decoded:
            return
        given, kept = (unicodedata.normalize("NFKC", self._added.sub(" ", each)).split() for each in (text, decoded))
        for before, after in zip([*given, ""], [*kept, ""], strict=False):
            if before != after:
                raise InvalidRequestError(
                    f"the tokenizer does not keep this text: {before[:50]!r} comes back as {after[:50]!r}. "
                    "Name another with --tokenizer."
                )

    @cached_property
    def _added(self) -> re.Pattern[str]:
        """SentencePiece's tokenizers put a space after these."""
        return _any_of({token.content for token in self.tokenizer.added_tokens_decoder.values()})


def _through(trained: bytes, ends: set[int]) -> bytes:
    """An end token that takes in the white space after it ends outside its answer, and is trained all the same."""
    flags = bytearray(trained.ljust(max(ends) + 1, b"\0"))
    for index in ends:
        flags[index] = 1
    return bytes(flags)


def _any_of(words: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif is_dataclass(value):
        yield from _texts_in([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts_in(item)
