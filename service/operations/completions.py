"""Continues text or a chat, whatever the protocol: prompts go in, and each choice comes out piece by piece."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pissa_serve.actors.sampling.drafts import Draft, SampleDraft
from pissa_serve.clients.errors import TooLargeError
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.sampling import Likeliest, SamplingRequest
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.operations.models import Model, Models
from pissa_serve.service.operations.streams import Streams
from pissa_serve.service.operations.text.parts import Parts
from pissa_serve.service.operations.text.prompts import Chat, Prompt, prepare
from pissa_serve.service.operations.text.reading import Finish, read
from pissa_serve.service.operations.text.tokenizer import ModelText
from pissa_serve.service.operations.text.workers import TextWorker, TextWorkers

MAX_LISTED_TOKENS = 2**20
"""Of the tokens that an answer echoes or scores, alternatives included. The API holds them all at once."""


@dataclass(frozen=True)
class Wanted:
    prompts: Sequence[str | list[int] | Chat]
    choices: int
    """For each prompt."""
    max_tokens: int | None
    """It may be 0. None: as many as fit."""
    stop: Sequence[str]
    alternatives: int | None
    """How many of the likeliest tokens go with each token's log-probability. None: no log-probabilities."""
    echo: bool
    """Whether each choice begins with its prompt."""
    live: bool
    """Whether pieces come while the samples run."""
    settings: Mapping[str, Any]
    """Further fields of a `SampleRequest`."""


@dataclass
class Scores:
    """A row of tokens. Alternatives stay ids until they are written, since there may be millions."""

    tokens: list[int]
    logprobs: Sequence[float | None]
    likeliest: list[Likeliest]
    offsets: list[int]
    """Where each begins in its choice's text."""
    spelling: dict[int, bytes] = field(default_factory=dict)


class Piece(NamedTuple):
    choice: int
    """Counted through all prompts."""
    parts: Parts
    scores: Scores | None
    finish: Finish | None


class Used(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """Those of the prompts that earlier requests had computed."""


Deliver = Callable[[Piece], Awaitable[None]]


class Completions:
    def __init__(self, models: Models, streams: Streams, workers: TextWorkers) -> None:
        self._models, self._streams, self._workers = models, streams, workers

    async def complete(self, principal: Principal, model: Model, wanted: Wanted, deliver: Deliver) -> Used:
        """If one prompt fails, or the caller is cancelled, all that is still queued or running is cancelled."""
        preparer, tenant = self._workers.of(model.pool, "prompts"), principal.tenant
        prompts = [await preparer.run(tenant, prepare, given, wanted.stop, wanted.echo) for given in wanted.prompts]
        _check_size(wanted, prompts, model.pool.settings["max_sequence_tokens"])
        weights = {"model": model.pool.name, "checkpoint": await self._models.checkpoint(principal, model)}
        worker = self._workers.of(model.pool, "answers")

        async def answer(index: int, prompt: Prompt) -> Used:
            choices = _Choices(tenant, worker, wanted, prompt, index * wanted.choices, deliver)
            request = validated(SamplingRequest, _settings(wanted, prompt) | weights)
            async with aclosing(self._streams.follow(principal, request, wanted.live)) as drafts:
                async for draft in drafts:
                    if not await choices.take(draft):
                        break
            return Used(len(prompt.tokens), choices.tokens, choices.cached)

        answers = [asyncio.create_task(answer(index, prompt)) for index, prompt in enumerate(prompts)]
        try:
            return Used(*map(sum, zip(*await asyncio.gather(*answers), strict=True)))
        finally:
            for task in answers:
                task.cancel()


def _check_size(wanted: Wanted, prompts: Sequence[Prompt], longest: int) -> None:
    lengths = [len(prompt.tokens) for prompt in prompts]
    count = sum(lengths) if wanted.echo else 0
    if wanted.alternatives is not None:
        count += sum(longest - length if wanted.max_tokens is None else wanted.max_tokens for length in lengths)
        count *= 1 + wanted.alternatives
    if (count := count * wanted.choices) > MAX_LISTED_TOKENS:
        raise TooLargeError(
            f"With echo and logprobs the answer could list {count:,} tokens, and the limit is {MAX_LISTED_TOKENS:,}. "
            "Ask for fewer prompts, choices or alternatives, or set a lower max_tokens."
        )


def _settings(wanted: Wanted, prompt: Prompt) -> dict[str, Any]:
    scores_prompt = wanted.echo and wanted.alternatives is not None
    return {
        **wanted.settings,
        "prompt": prompt.tokens,
        "num_samples": wanted.choices,
        "max_tokens": 1 if wanted.max_tokens == 0 else wanted.max_tokens,  # the prompt's pass gives one anyway
        "stop": (*wanted.stop, *(() if wanted.settings.get("ignore_eos") else prompt.stop)),
        "top_logprobs": wanted.alternatives or 0,
        "prompt_logprobs": scores_prompt,
        "prompt_top_logprobs": wanted.alternatives if scores_prompt else 0,
    }


class _Choices:
    """Those of one prompt."""

    def __init__(
        self, tenant: str, worker: TextWorker, wanted: Wanted, prompt: Prompt, first: int, deliver: Deliver
    ) -> None:
        self._tenant, self._worker, self._wanted, self._first, self._deliver = tenant, worker, wanted, first, deliver
        self._prompt, self._echo = prompt.tokens, prompt.echo
        self._readers = dict.fromkeys(range(wanted.choices), prompt.reader)
        self.tokens = self.cached = 0

    async def take(self, draft: Draft) -> bool:
        """Whether any of them goes on."""
        self.cached += draft.cached_tokens
        if echo := self._echo:
            self._echo, likeliest = None, draft.prompt_top_logprobs or []
            scores = await self._spelled(Scores(self._prompt, draft.prompt_logprobs or [], likeliest, echo.offsets))
            for number in self._readers:
                await self._deliver(Piece(self._first + number, Parts(echo.text), scores, None))
        for number, news in draft.samples.items():
            if number in self._readers:
                await self._read(number, SampleDraft(0, [], [], [], "length") if self._wanted.max_tokens == 0 else news)
        return bool(self._readers)

    async def _read(self, number: int, news: SampleDraft) -> None:
        found = await self._worker.run(self._tenant, read, self._readers.pop(number), news.tokens, news.stop_reason)
        if not found.finish:
            self._readers[number] = found.reader
        count = len(found.offsets)
        self.tokens += count
        scores = Scores(news.tokens[:count], news.logprobs[:count], news.top_logprobs[:count], found.offsets)
        await self._deliver(Piece(self._first + number, found.parts, await self._spelled(scores), found.finish))

    async def _spelled(self, scores: Scores) -> Scores | None:
        if self._wanted.alternatives is None:
            return None
        tokens = {*scores.tokens, *(token for likeliest in scores.likeliest for token, _ in likeliest)}
        scores.spelling = await self._worker.run(self._tenant, ModelText.spell, tokens)
        return scores
