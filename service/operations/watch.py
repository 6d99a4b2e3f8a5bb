"""What this replica knows of requests without reading the log: what it has accepted, and what the pools' feeds say."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from pissa_serve.service.base.recent import Recent
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.pools.feed import NOTICE_BYTES, Bookmark
from pissa_serve.service.records.notices import Ended
from pissa_serve.service.records.requests import FutureState

REMEMBERED_BYTES = 32 * 2**20
REMEMBERED_SECONDS = 600
FOLLOW_SECONDS = 10.0
ABSENT_SECONDS = 0.5


class Listener:
    """One client's wait."""

    def __init__(self) -> None:
        self.pools: set[str] = set()
        self.heard: list[Ended] = []
        self.missed = False
        """Whether any of its requests may have ended unheard."""
        self.woken = asyncio.Event()

    async def sleep(self, seconds: float) -> None:
        """For so long, or until there is news."""
        timer = asyncio.get_running_loop().call_later(seconds, self.woken.set)
        try:
            await self.woken.wait()
        finally:
            timer.cancel()
            self.woken.clear()


class Watch:
    """But for `remember`, it is used on the event loop. A request that it has as queued may have ended since."""

    def __init__(self, settings: Settings, coordinators: Coordinators) -> None:
        self._coordinators = coordinators
        # Half, since a request's time starts anew when it ends, and it must not be answered after the log forgets it.
        self._requests = Recent[FutureState](min(REMEMBERED_SECONDS, settings.result_seconds / 2), REMEMBERED_BYTES)
        self._listeners: dict[str, set[Listener]] = {}
        """By request."""
        self._audiences: dict[str, set[Listener]] = {}
        """By pool."""
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._bookmarks: dict[str, Bookmark] = {}

    def remember(self, request: FutureState) -> None:
        note = request.note or {}
        noted = 8 * len(note.get("columns", ())) + len(str(note.get("targets", "")))
        self._requests.put(request.id, request, NOTICE_BYTES + noted + len(request.result or b""))

    def recall(self, request_id: str) -> FutureState | None:
        return self._requests.get(request_id)

    def forget(self, request_id: str) -> None:
        self._requests.drop(request_id)

    @contextmanager
    def listening(self, ids: Collection[str]) -> Iterator[Listener]:
        """Enter it before reading the log, so that nothing ends unheard in between."""
        listener = Listener()
        for request_id in ids:
            self._listeners.setdefault(request_id, set()).add(listener)
        try:
            yield listener
        finally:
            for pool in listener.pools:
                self._audiences[pool].discard(listener)
            for request_id in ids:
                self._listeners[request_id].discard(listener)
                if not self._listeners[request_id]:
                    del self._listeners[request_id]

    def follow(self, listener: Listener, pools: set[str]) -> None:
        """However many listen to a pool, one call at a time goes to its coordinator."""
        listener.pools |= pools
        for pool in pools:
            self._audiences.setdefault(pool, set()).add(listener)
            if pool not in self._followers or self._followers[pool].done():
                self._followers[pool] = asyncio.create_task(self._follow(pool))

    def hear(self, ended: Ended) -> None:
        if ended.status is None:
            self.forget(ended.id)
        elif request := self._requests.get(ended.id):
            self.remember(concluded(request, ended))
        for listener in self._listeners.get(ended.id, ()):
            listener.heard.append(ended)
            listener.woken.set()

    async def _follow(self, pool: str) -> None:
        while self._audiences[pool]:
            news = await self._coordinators.follow(pool, self._bookmarks.get(pool), FOLLOW_SECONDS)
            if news is None:
                await asyncio.sleep(ABSENT_SECONDS)
            else:
                self._bookmarks[pool] = news.bookmark
            if news is None or news.ended is None:
                self._doubt(pool)
            else:
                for ended in news.ended:
                    self.hear(ended)

    def _doubt(self, pool: str) -> None:
        for request in self._requests.values():
            if request.pool == pool and request.status == "queued":
                self.forget(request.id)
        for listener in self._audiences[pool]:
            listener.missed = True
            listener.woken.set()


def concluded(request: FutureState, ended: Ended) -> FutureState:
    size = len(ended.result or b"")
    return request._replace(status=ended.status or "queued", error=ended.error, result=ended.result, result_bytes=size)
