"""Those who wait for the tokens of samples that are under way. Nothing is kept for them: the ranks have it all."""

import asyncio
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future

from pissa_serve.actors.sampling.drafts import Draft, Heard

Drafts = dict[str, Draft]
"""By request."""


class Watchers:
    """An API replica watches all its streams with one call at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Future[Drafts], Mapping[str, Heard]] = {}

    async def wait(self, heard: Mapping[str, Heard], seconds: float) -> Drafts:
        """Until a turn of sampling has brought news of one of these requests, or nothing after so long."""
        answer: Future[Drafts] = Future()
        with self._lock:
            self._waiting[answer] = heard
        try:
            await asyncio.wait([asyncio.wrap_future(answer)], timeout=seconds)
        finally:
            with self._lock:
                del self._waiting[answer]
        return answer.result() if answer.done() else {}

    def inform(self, running: Collection[str], peek: Callable[[Mapping[str, Heard]], Drafts]) -> None:
        """Called on the engine's thread. The ranks are asked only about requests that somebody watches."""
        with self._lock:
            waiting = [(answer, heard) for answer, heard in self._waiting.items() if not answer.done()]
        for answer, heard in waiting:
            watched = {request: counts for request, counts in heard.items() if request in running}
            if watched and (drafts := peek(watched)):
                answer.set_result(drafts)
