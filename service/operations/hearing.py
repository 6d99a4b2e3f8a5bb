"""What one follower of a sampling request has heard, so that it hears each token once."""

import asyncio

from pissa_serve.actors.sampling.drafts import Draft, Heard, SampleDraft, checksum

_NO_MORE = 2**31


class Hearing:
    """After a crash the ranks draw a request's tokens again. A sample that then takes another way is *lost*."""

    def __init__(self, samples: int) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(samples)]
        self.lost: list[int] = []
        self.open = dict.fromkeys(range(samples), checksum(()))
        """The checksum of each sample that has neither ended nor been lost."""
        self.woken = asyncio.Event()
        self._unread = Draft({})

    @property
    def heard(self) -> Heard:
        return tuple(len(tokens) if number in self.open else _NO_MORE for number, tokens in enumerate(self.tokens))

    def hear(self, draft: Draft) -> None:
        """It must answer the present `heard`."""
        if not any(self.heard):
            self._unread = draft._replace(samples={})
        for number, news in draft.samples.items():
            if number not in self.open:
                continue
            if news.earlier != self.open.pop(number):
                self.lost.append(number)
                continue
            if not news.stop_reason:
                self.open[number] = checksum(news.tokens, news.earlier)
            self.tokens[number] += news.tokens
            self._unread.samples[number] = _joined(self._unread.samples.get(number), news)
        self.woken.set()

    def take(self) -> Draft:
        """All that is new since the last time."""
        self.woken.clear()
        unread, self._unread = self._unread, Draft({})
        return unread


def _joined(first: SampleDraft | None, second: SampleDraft) -> SampleDraft:
    if first is None:
        return second
    tokens, logprobs = first.tokens + second.tokens, first.logprobs + second.logprobs
    return SampleDraft(first.earlier, tokens, logprobs, first.top_logprobs + second.top_logprobs, second.stop_reason)
