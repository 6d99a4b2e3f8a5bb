"""Finds the text that a model should give for each answer of a chat, after the prompt that it would get in use."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.examples import Chat, Message
from pissa_serve.service.commands.train.tokens import reasoning
from pissa_serve.service.commands.train.tokens.template import ASKED, MARK, THINKING_SWITCHES, Template

Spans = list[tuple[int, int]]
"""The stretches of a text that are trained."""


@dataclass(frozen=True)
class Answers:
    template: Template
    controls: tuple[str, ...]
    eos: str | None

    def texts(self, chat: Chat) -> list[tuple[str, Spans]]:
        """Where a template rewrites earlier turns, as Qwen3's does, a chat takes more than one sequence."""
        trained = [index for index, message in enumerate(chat.messages) if message.trained]
        texts: list[tuple[str, Spans]] = []
        for index in trained:
            history, message = chat.messages[:index], chat.messages[index]
            asked = self._with_thinking(chat, history, message)
            prompt = self.template.render(asked, history, True)
            whole = prompt + self._ended(asked, history, message, self._answer(asked, history, message, prompt))
            earlier = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
            texts.append((whole, [*earlier, (len(prompt), len(whole))]))
        self.template.check_context(chat, chat.messages[: trained[-1]])
        return texts

    def _with_thinking(self, chat: Chat, history: Sequence[Message], message: Message) -> Chat:
        """Some templates leave room for reasoning only when asked to."""
        if not reasoning.apart(message).reasoning or chat.variables.keys() & THINKING_SWITCHES:
            return chat
        switches = {name: True for name in THINKING_SWITCHES if name in self.template.variables}
        return replace(chat, variables=chat.variables | switches)

    def _answer(self, chat: Chat, history: Sequence[Message], message: Message, prompt: str) -> str:
        whole = self.template.render(chat, (*history, message), False)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = self._from_heading(chat, history, whole) or self._cut_out(chat, history, whole, prompt)
        unclosed = reasoning.is_open(prompt) and reasoning.CLOSE not in answer
        if unclosed or not _says(answer, message):
            answer = self._with_reasoning_restored(chat, history, message, prompt)
        if not answer or not _says(answer, message):
            raise InvalidRequestError("the chat template leaves out the answer, or a part of it. Try --plain.")
        return self._without_next_prompt(answer, prompt)

    def _without_next_prompt(self, answer: str, prompt: str) -> str:
        """Some templates open another answer at the end, asked or not. The answer then ends as its prompt does."""
        shared = os.path.commonprefix([answer[::-1], prompt[::-1]])[::-1]  # noqa: RUF071 (these are no paths)
        ends = [shared.find(token) + len(token) for token in self.controls if token in shared] if shared.strip() else []
        return answer[: len(answer) - len(shared) + min(ends)] if ends else answer

    def _from_heading(self, chat: Chat, history: Sequence[Message], whole: str) -> str:
        """For a template that has the model write a heading before its text. Empty for any other.

        gpt-oss's heading names a channel, and its template drops the reasoning of earlier calls once an answer follows.
        """
        first_prompt, first_lead = self.template.render(chat, [ASKED], True), self._lead(chat, [ASKED])
        heading = first_lead[len(first_prompt) :] if first_lead.startswith(first_prompt) else ""
        if not heading.strip():
            return ""
        lead = self._lead(chat, history)
        start = lead.removesuffix(heading)
        return whole[len(start) :] if lead.endswith(heading) and whole.startswith(start) else ""

    def _lead(self, chat: Chat, history: Sequence[Message]) -> str:
        """All that the template writes before the text of the next answer."""
        return self.template.render(chat, (*history, Message("assistant", MARK)), False).partition(MARK)[0]

    def _cut_out(self, chat: Chat, history: Sequence[Message], whole: str, prompt: str) -> str:
        """Mistral's template, for one, writes the system message only while the last turn is the user's."""
        lead = self._lead(chat, history)
        gap_is_given = prompt[-1:].isspace() or prompt.startswith(lead)
        start = lead if gap_is_given and whole.startswith(lead) else lead.rstrip()
        answer = whole[len(start) :] if whole.startswith(start) else ""
        return answer.lstrip().removeprefix(reasoning.OPEN).lstrip() if reasoning.is_open(prompt) else answer

    def _with_reasoning_restored(self, chat: Chat, history: Sequence[Message], message: Message, prompt: str) -> str:
        """Some templates drop reasoning from every answer, or do not close what their prompt has opened."""
        if reasoning.is_open(prompt) and reasoning.CLOSE in message.content and reasoning.OPEN not in message.content:
            message = replace(message, content=reasoning.OPEN + message.content)
        split = reasoning.apart(message)
        whole = self.template.render(chat, (*history, replace(split, reasoning="")), False)
        rest = self._cut_out(chat, history, whole, prompt)
        if rest and reasoning.is_open(prompt):
            return reasoning.closing(prompt, split.reasoning) + rest
        closed = prompt.rstrip().endswith(reasoning.CLOSE)
        if closed and split.reasoning:
            raise InvalidRequestError("an answer has reasoning, but the chat template's prompt has turned that off.")
        has_tags = reasoning.CLOSE in self.template.source
        return reasoning.inline(replace(split, content=rest)) if rest and has_tags else rest

    def _ended(self, chat: Chat, history: Sequence[Message], message: Message, answer: str) -> str:
        """Up to the token at which generation is to stop. The model stops before the line break after it."""
        said = message.content.strip()
        own_ending = said.endswith(self.controls) and answer.rstrip().endswith(said)  # not the template's
        if answer.rstrip().endswith((self.eos or ()) if own_ending else self.controls):
            return answer.rstrip()
        if ending := self._next_turns_opening(chat, history, message):
            return answer + ending
        if not self.eos:
            raise InvalidRequestError("neither the chat template nor the tokenizer has a token that ends an answer.")
        return answer + self.eos

    def _next_turns_opening(self, chat: Chat, history: Sequence[Message], message: Message) -> str:
        """GLM's template, for one, ends no turn. Its models stop at the token that opens the next."""
        stand_in = replace(message, content="" if message.calls else MARK, reasoning="")
        following = Message("tool" if message.calls else "user", "?")
        with suppress(InvalidRequestError):
            alone = self.template.render(chat, (*history, stand_in), False)
            tail = alone[alone.rfind(message.calls[-1].name if message.calls else MARK) :]
            after = self.template.render(chat, (*history, stand_in, following), False).rpartition(tail)[2]
            return max(filter(after.startswith, self.controls), key=len, default="")
        return ""


def _says(answer: str, message: Message) -> bool:
    squeezed = "".join(answer.split())
    wanted = [*reasoning.pieces(message), *(call.name for call in message.calls)]
    named_often_enough = all(squeezed.count(call.name) >= wanted.count(call.name) for call in message.calls)
    return named_often_enough and all("".join(piece.split()) in squeezed for piece in wanted)
