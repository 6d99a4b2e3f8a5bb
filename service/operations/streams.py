"""Submits a sampling request and follows its tokens. Whoever stops following cancels it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgpack
from starlette.concurrency import run_in_threadpool

from pissa_serve.actors.sampling.drafts import Draft, draft
from pissa_serve.clients.errors import JobCancelledError, PissaError
from pissa_serve.clients.schemas.sampling import SampleResult, SamplingRequest
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.operations.futures import Futures
from pissa_serve.service.operations.hearing import Hearing
from pissa_serve.service.operations.samples import Samples
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import usage
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.requests import FutureState

WATCH_SECONDS = 0.2
"""A new stream joins its pool's next call, so it may wait this long while all the others stand still."""


class Streams:
    def __init__(self, database: Database, samples: Samples, futures: Futures, coordinators: Coordinators) -> None:
        self._database, self._samples, self._futures, self._coordinators = database, samples, futures, coordinators
        self._watched: dict[str, dict[str, Hearing]] = defaultdict(dict)
        """By pool and request."""
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    async def follow(self, principal: Principal, request: SamplingRequest, live: bool) -> AsyncGenerator[Draft, None]:
        """Each token once, in order, and a stop reason for each sample. Unless `live`, all of it comes at the end."""
        hearing = Hearing(request.num_samples)
        async with aclosing(self._follow_logged(principal, request, hearing, live)) as drafts:
            async for news in drafts:
                yield news
        for number in hearing.lost:
            async with aclosing(self.follow(principal, _rest(request, hearing.tokens[number]), live)) as drafts:
                async for news in drafts:
                    yield Draft({number: news.samples[0]})

    async def _follow_logged(
        self, principal: Principal, request: SamplingRequest, hearing: Hearing, live: bool
    ) -> AsyncGenerator[Draft, None]:
        submitted = asyncio.create_task(self._samples.submit(principal, request, Identity()))
        ending = asyncio.create_task(self._result(principal, submitted, hearing, live))
        ending.add_done_callback(lambda _: hearing.woken.set())
        try:
            while hearing.open or hearing.woken.is_set():
                await hearing.woken.wait()
                if ending.done() and hearing.open:
                    hearing.hear(draft(ending.result(), hearing.heard, whole=True))
                if (news := hearing.take()).samples:
                    yield news
        finally:
            if ending.cancel() or ending.exception():
                leaving = asyncio.create_task(self._abandon(principal, submitted, len(request.prompt), hearing))
                self._leaving.add(leaving)
                leaving.add_done_callback(self._leaving.discard)

    async def _result(
        self, principal: Principal, submitted: asyncio.Task[FutureState], hearing: Hearing, live: bool
    ) -> SampleResult:
        logged = await asyncio.shield(submitted)  # it may reach the log all the same, and must then be cancelled
        if live:
            self._watched[logged.pool][logged.id] = hearing
            if logged.pool not in self._watchers or self._watchers[logged.pool].done():
                self._watchers[logged.pool] = asyncio.create_task(self._watch(logged.pool))
        try:
            packed = await self._futures.result(principal, logged.id)
        finally:
            self._watched[logged.pool].pop(logged.id, None)
        return await run_in_threadpool(lambda: SampleResult.model_validate(msgpack.unpackb(packed)))

    async def _watch(self, pool: str) -> None:
        """However many streams a pool has, one call at a time goes to its coordinator."""
        watched = self._watched[pool]
        while watched:
            heard = {request: hearing.heard for request, hearing in watched.items()}
            drafts = await self._coordinators.drafts(pool, heard, WATCH_SECONDS)
            if drafts is None:
                await asyncio.sleep(WATCH_SECONDS)
                continue
            for request in drafts.keys() & watched.keys():
                watched[request].hear(drafts[request])

    async def _abandon(
        self, principal: Principal, submitted: asyncio.Task[FutureState], prompt_tokens: int, hearing: Hearing
    ) -> None:
        """The pool counts only requests that it finishes, so what has been streamed is counted here."""
        with suppress(PissaError):
            ended = await self._futures.cancel(principal, (await submitted).id)
            sampled = sum(map(len, hearing.tokens))
            if sampled and ended.error and ended.error["code"] == JobCancelledError.code:
                await run_in_threadpool(self._count, ended, {"prompt_tokens": prompt_tokens, "sampled_tokens": sampled})

    def _count(self, request: FutureState, used: dict[str, int]) -> None:
        with self._database.transaction() as session:
            usage.add(session, request.tenant, request.pool, used)


def _rest(request: SamplingRequest, tokens: list[int]) -> SamplingRequest:
    """One sample, which goes on after the tokens that its reader already has."""
    changes = {"num_samples": 1, "seed": None, "prompt_logprobs": False, "prompt_top_logprobs": 0}
    left = request.max_tokens and request.max_tokens - len(tokens)
    return request.model_copy(update=changes | {"prompt": request.prompt + tokens, "max_tokens": left})
