"""Tells the API's replicas which requests have ended. Each replica follows it with one call at a time."""

import asyncio
import secrets
import threading
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from pissa_serve.service.records.notices import Ended

KEPT_BYTES = 16 * 2**20
NOTICE_BYTES = 512
"""What a notice is taken to weigh without its result."""


class Bookmark(NamedTuple):
    """How far a replica has read."""

    feed: str
    read: int


class FeedPage(NamedTuple):
    bookmark: Bookmark
    ended: list[Ended] | None
    """None: the reader has missed some, and must look in the log."""


class Feed:
    """It keeps the latest notices, so that a replica misses none between two calls."""

    def __init__(self) -> None:
        self._name, self._lock = secrets.token_hex(8), threading.Lock()
        self._kept: deque[Ended] = deque()
        self._published = self._kept_bytes = 0
        self._followers: set[asyncio.Future[None]] = set()

    def publish(self, ended: Sequence[Ended]) -> None:
        """Called on any thread, once the outcomes are in the log."""
        if not ended:
            return
        with self._lock:
            self._kept.extend(ended)
            self._published += len(ended)
            self._kept_bytes += sum(map(_weight, ended))
            while self._kept_bytes > KEPT_BYTES:
                self._kept_bytes -= _weight(self._kept.popleft())
            followers, self._followers = self._followers, set()
        for follower in followers:
            follower.get_loop().call_soon_threadsafe(_wake, follower)

    async def follow(self, bookmark: Bookmark | None, seconds: float) -> FeedPage:
        """What has ended since the bookmark, as soon as there is any, or nothing after so long."""
        loop = asyncio.get_running_loop()
        with self._lock:
            if bookmark != (self._name, self._published):
                return self._since(bookmark)
            self._followers.add(follower := loop.create_future())
        timer = loop.call_later(seconds, _wake, follower)
        try:
            await follower
        finally:
            timer.cancel()
        with self._lock:
            self._followers.discard(follower)
            return self._since(bookmark)

    def _since(self, bookmark: Bookmark | None) -> FeedPage:
        latest = Bookmark(self._name, self._published)
        if bookmark is None or bookmark.feed != self._name or self._published - bookmark.read > len(self._kept):
            return FeedPage(latest, None)
        newest_first = list(islice(reversed(self._kept), self._published - bookmark.read))
        return FeedPage(latest, newest_first[::-1])


def _weight(ended: Ended) -> int:
    return NOTICE_BYTES + len(ended.result or b"")


def _wake(follower: asyncio.Future[None]) -> None:
    if not follower.done():
        follower.set_result(None)
