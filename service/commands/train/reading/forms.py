"""Recognizes a row's form: a chat, a prompt and an answer, a preference pair, or raw text."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.examples import Chat, Example, LeftOut, Message, Preference, RawText
from pissa_serve.service.commands.train.reading.fields import SWITCHES, Fields, as_list, as_object, as_text, is_flag
from pissa_serve.service.commands.train.reading.messages import (
    MAX_MESSAGES,
    holds_messages,
    read_content,
    read_messages,
    read_tools,
)
from pissa_serve.service.commands.train.reading.rows import column_key
from pissa_serve.service.commands.train.settings import TextColumns

# In each of these, a group of names counts only if the groups before it are absent.
_CHATS = (("messages", "conversations"), ("conversation",))
_PROMPTS = (("prompt", "question"), ("instruction",), ("query", "problem"), ("input",))
_ANSWERS = (("answer", "completion", "response"), ("output",), ("solution", "target"))
_CHOSEN = (("chosen", "chosen_response", "preferred_output"),)
_REJECTED = (("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),)
_TEXTS = (("text",),)
Names = tuple[tuple[str, ...], ...]


class Forms:
    def __init__(self, columns: TextColumns) -> None:
        def names(given: str | None, usual: Names) -> Names:
            return ((column_key(given),),) if given else usual

        self._columns, self._ignored = columns, {column_key(name) for name in columns.ignore_column}
        self._chats, self._answers = names(columns.messages_column, _CHATS), names(columns.answer_column, _ANSWERS)
        self._chosen, self._rejected = names(columns.chosen_column, _CHOSEN), names(columns.rejected_column, _REJECTED)
        self._texts = names(columns.text_column, _TEXTS)
        self._prompt_parts = [column_key(name) for name in columns.prompt_column]
        self._prompts = (tuple(self._prompt_parts),) if self._prompt_parts else _PROMPTS
        self.unread: set[str] = set()
        """The columns that held something and were not read."""

    @property
    def names(self) -> set[str]:
        """Of the columns that hold an example's text."""
        kinds = (self._chats, self._prompts, self._answers, self._chosen, self._rejected, self._texts)
        return {name for kind in kinds for name in _flat(kind)}

    def read(self, values: dict[str, Any]) -> Example | LeftOut:
        row = Fields(values, "the row", self._ignored, self.unread)
        example = self._example(row)
        switches = {name: row.switch(name, digits=name != "label") for name in ("label", "kto_tag", *SWITCHES)}
        row.close()
        if off := [name for name, value in switches.items() if value is False]:
            return LeftOut(f"its {off[0]} says not to train it")
        if isinstance(example, Preference):
            if example.chosen == example.rejected:
                return LeftOut("its chosen and rejected answers are the same")
            return _left_out(example.chosen) or _left_out(example.rejected) or example
        return _left_out(example) or example

    def _example(self, row: Fields) -> Example:
        columns = self._columns
        if columns.text_column:
            return RawText(_text(row, column_key(columns.text_column), "--text-column"))
        if columns.rejected_column or columns.chosen_column:
            return self._preference(row)
        answer_is_named = columns.messages_column or columns.answer_column or columns.reasoning_column
        if not answer_is_named and row.has(*_flat(self._chosen + self._rejected)):
            return self._preference(row)
        if self._is_chat(row):
            return _chat(row, self._messages(row))
        named = self._prompt_parts or answer_is_named
        if not named and row.lists("text") and not row.has(*_flat(self._prompts + self._answers)):
            return RawText(row.text("text"))
        prompt, prompt_is_text = self._prompt(row)
        answer = _take(row, self._answers, "--answer-column")
        messages = prompt + _after(prompt, _answer(row, answer, "the answer"))
        if columns.reasoning_column:
            reasoning = _text(row, column_key(columns.reasoning_column), "--reasoning-column")
            messages[-1] = replace(messages[-1], reasoning=reasoning or messages[-1].reasoning)
        return _chat(row, messages, pair=prompt_is_text and not holds_messages(answer))

    def _is_chat(self, row: Fields) -> bool:
        if self._prompt_parts or self._columns.answer_column or self._columns.reasoning_column:
            return False
        if self._columns.messages_column or row.has(*_flat(self._chats)):
            return True
        return row.lists(*_flat(self._chats)) and not row.has(*_flat(self._prompts + self._texts))

    def _messages(self, row: Fields) -> list[Message]:
        """A chat that ends with the user's turn or a tool's is the prompt for an answer beside it."""
        turns = _take(row, self._chats, "--messages-column")
        messages = read_messages(row, turns, "the chat", trained=True)
        if messages[-1].role not in ("user", "tool") or not row.has(*_flat(_ANSWERS)):
            return messages
        prompt = read_messages(row, turns, "the chat", trained=False)
        return prompt + _after(prompt, _answer(row, _take(row, _ANSWERS, ""), "the answer"))

    def _prompt(self, row: Fields) -> tuple[list[Message], bool]:
        """Its messages, and whether it was text."""
        if self._prompt_parts:
            blank = [name for name in self._prompt_parts if row.lists(name) and not row.has(name)]
            parts = [row.take([name], "--prompt-column") for name in self._prompt_parts if name not in blank]
        elif _present(row, _PROMPTS) == ("instruction",):
            parts = [row.take(["instruction"]), row.text("context"), row.text("input")]
        else:
            parts = [_take(row, _PROMPTS, "--prompt-column")]
        parts = [part for part in parts if part != ""]
        if len(parts) == 1 and holds_messages(parts[0]):
            return read_messages(row, parts[0], "the prompt", trained=False), False
        texts = [read_content(row, part, "the prompt")[0] for part in parts]
        return [Message("user", "\n\n".join(filter(None, texts)))], True

    def _preference(self, row: Fields) -> Preference:
        """The prompt stands apart, or both sides begin with it. Some give the chosen answer as an ordinary one."""
        rejected = _take(row, self._rejected, "--rejected-column")
        has_chosen = bool(self._columns.chosen_column) or row.lists(*_flat(self._chosen))
        if not has_chosen and not self._columns.rejected_column and is_flag(rejected):
            raise InvalidRequestError(
                f"the row has no 'chosen', and its rejected answer {str(rejected)!r} looks like a flag. If it is one, "
                "take out the rows that it rejects and give --ignore-column. If not, name it with --rejected-column."
            )
        if not has_chosen and self._is_chat(row):
            chosen = _take(row, self._chats, "--messages-column")
        else:
            chosen = _take(row, self._chosen if has_chosen else self._chosen + self._answers, "--chosen-column")
        has_prompt = self._is_chat(row) or self._prompt_parts or row.has(*_flat(_PROMPTS))
        if not has_prompt and not holds_messages(chosen):
            return Preference(RawText(as_text(chosen, "'chosen'")), RawText(as_text(rejected, "'rejected'")))
        good, bad = _answer(row, chosen, "'chosen'"), _answer(row, rejected, "'rejected'")
        holder, is_text = row, False
        if good[0].role != "assistant":
            prompt, good, bad = _shared_prompt(good, bad)
        elif self._is_chat(row):
            prompt = read_messages(row, _take(row, self._chats, "--messages-column"), "the chat", trained=False)
        elif isinstance(row.peek("input"), dict):  # OpenAI's form
            holder = row.inner(row.take(["input"]), "the input")
            prompt = read_messages(holder, holder.take(["messages"]), "the chat", trained=False)
        else:
            prompt, is_text = self._prompt(row)
        if prompt[-1] == replace(good[0], trained=False):
            prompt = prompt[:-1]  # the chat beside the pair ends with the chosen answer
        good, bad = _after(prompt, good), _after(prompt, bad)
        around = _chat(holder, prompt, pair=is_text and not holds_messages(chosen))
        if holder is not row:
            holder.close("the input's ")
        return Preference(*(replace(around, messages=(*around.messages, *side)) for side in (good, bad)))


def _flat(names: Names) -> list[str]:
    return [name for group in names for name in group]


def _present(row: Fields, names: Names) -> tuple[str, ...]:
    """The first group that holds something, or else the first that is there at all."""
    groups = [group for group in names if row.has(*group)] or [group for group in names if row.lists(*group)]
    return groups[0] if groups else tuple(_flat(names))


def _take(row: Fields, names: Names, option: str) -> Any:
    return row.take(_present(row, names), option)


def _answer(row: Fields, value: Any, what: str) -> list[Message]:
    if holds_messages(value):
        return read_messages(row, value, what, trained=True)
    content, reasoning = read_content(row, value, what)
    return [Message("assistant", content, True, reasoning)]


def _after(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An answer may be a whole chat, which repeats its prompt."""
    if len(answer) > len(prompt) and [replace(message, trained=False) for message in answer[: len(prompt)]] == prompt:
        return answer[len(prompt) :]
    if prompt and prompt[-1].role == "user" and answer[0].role != "assistant":
        raise InvalidRequestError(
            "an answer begins neither with the assistant's message nor with the prompt. "
            "If it is a whole chat, name it with --messages-column."
        )
    return answer


def _text(row: Fields, name: str, option: str) -> str:
    """The column must be there, but may be null."""
    return row.text(name) if row.lists(name) else str(row.take([name], option))


def _shared_prompt(good: list[Message], bad: list[Message]) -> tuple[list[Message], list[Message], list[Message]]:
    if bad[0].role == "assistant":  # it stands in for the chosen chat's last answer
        bad = good[:-1] + bad
    shared = len(list(takewhile(lambda both: both[0] == both[1], zip(good[:-1], bad[:-1], strict=False))))
    if good[shared].role != "assistant" or bad[shared].role != "assistant":
        raise InvalidRequestError("'chosen' and 'rejected' must begin with the same prompt, and differ in an answer.")
    return [replace(message, trained=False) for message in good[:shared]], good[shared:], bad[shared:]


def _chat(row: Fields, messages: list[Message], pair: bool = False) -> Chat:
    """With what any form may have beside its messages."""
    history = _history(row)
    system = read_content(row, row.maybe("system", "system_prompt") or "", "the system message")[0]
    opening = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    rest = messages[len(opening) :]
    if system and not any(message.content == system for message in opening):
        opening.insert(0, Message("system", system))
    settings = as_object(row.maybe("chat_template_kwargs") or {}, "chat_template_kwargs")
    variables = {name: value for name, value in settings.items() if value is not None}
    if (thinking := row.switch("enable_thinking")) is not None:
        variables["enable_thinking"] = thinking
    tools = read_tools(row.maybe("tools", "functions"))
    return Chat((*opening, *history, *rest), pair and not history, tools, variables)


def _history(row: Fields) -> list[Message]:
    """Earlier turns, which are context: as messages, or as Alpaca's pairs of a prompt and an answer."""
    turns = as_list(row.maybe("history"), "the history")
    if holds_messages(turns):
        return read_messages(row, turns, "the history", trained=False)
    if 2 * len(turns) > MAX_MESSAGES or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise InvalidRequestError(f"the history must be a list of up to {MAX_MESSAGES // 2} pairs, [prompt, answer].")
    said = (each for turn in turns for each in zip(("user", "assistant"), turn, strict=True))
    return [Message(role, as_text(text, "a turn of the history")) for role, text in said]


def _left_out(example: Chat | RawText) -> LeftOut | None:
    """Raises if there is nothing to learn from it, unless the row says so itself."""
    if isinstance(example, RawText):
        return None if example.text.strip() else LeftOut("its text is empty")
    messages = example.messages
    if not any(message.role == "assistant" for message in messages):
        raise InvalidRequestError("there is no assistant's message to train on.")
    if not any(message.trained for message in messages):
        return LeftOut("none of its answers is to be trained")
    if any(message.trained and not (message.content.strip() or message.calls) for message in messages):
        raise InvalidRequestError("an answer is empty.")
    if messages[0].trained or (example.pair and not any(message.content.strip() for message in messages[:-1])):
        raise InvalidRequestError("nothing comes before the first answer.")
    return None
