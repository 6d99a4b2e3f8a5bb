"""Tokens to text as they come: never a part of a character, and nothing of a stop string."""

from collections.abc import Sequence

from pissa_serve.service.operations.text.tokenizer import BROKEN, ModelText

CONTEXT_TOKENS = 8
MAX_HELD_TOKENS = 64
"""After so many without a whole character, the bytes are taken to be no text at all."""


class Decoder:
    """A token's text depends on those before it, so each is decoded together with the last that gave any."""

    def __init__(self, model: ModelText, prompt: Sequence[int] = ()) -> None:
        self._given, self._held = list(prompt[-CONTEXT_TOKENS:]), list[int]()
        while BROKEN in model.decode(self._given):
            del self._given[0]

    def take(self, model: ModelText, token: int) -> str:
        self._held.append(token)
        unfinished = model.decode(self._given + self._held).endswith(BROKEN)
        return "" if unfinished and len(self._held) < MAX_HELD_TOKENS else self.flush(model)

    def flush(self, model: ModelText) -> str:
        text = model.decode(self._given + self._held)[len(model.decode(self._given)) :]
        self._given, self._held = self._held if model.decode(self._held) else self._given + self._held, []
        del self._given[:-MAX_HELD_TOKENS]
        return text


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self._longest = max(map(len, strings), default=0)
        self.met = False

    def add(self, text: str) -> None:
        if self.met:
            return
        start = max(0, len(self._held) - self._longest)
        self._held += text
        if places := [place for string in self._strings if (place := self._held.find(string, start)) >= 0]:
            self._held, self.met = self._held[: min(places)], True

    def release(self, ended: bool) -> str:
        """All that can no longer turn out to begin a stop string."""
        held, sure = self._held, len(self._held)
        if not ended:
            starts = range(max(0, len(held) - self._longest), len(held))
            sure = next((at for at in starts if any(string.startswith(held[at:]) for string in self._strings)), sure)
        self._held = held[sure:]
        return held[:sure]
