"""Waits for the outcomes of requests, and cancels them. The log decides, and the pools' feeds save reading it."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import PissaError, UnavailableError
from pissa_serve.clients.schemas.futures import MAX_WAIT_SECONDS
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.operations.obstacles import Obstacles
from pissa_serve.service.operations.watch import Listener, Watch, concluded
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import requests
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.notices import Ended
from pissa_serve.service.records.requests import FutureState

CHECK_POOL_SECONDS = 1.0
READ_LOG_SECONDS = 5.0
"""A feed is only a hint, so a long wait reads the log this often."""
ANSWER_BYTES = 8 * 2**20
LONG_WAITS, LONG_WAITS_IN_ALL, SHORT_SECONDS = 256, 8192, 0.5
"""A wait holds one of a replica's places. Beyond so many of one tenant, or of all, further ones are cut short."""
_KEPT = re.compile(r" The request is kept, .*|The \w+ \S+ is kept, and will be tried again: ")


class Waited(NamedTuple):
    ended: list[FutureState]
    queued: list[FutureState]
    errors: dict[str, PissaError]
    """For the ids that are unknown, or cannot run at present."""


class Futures:
    def __init__(self, database: Database, coordinators: Coordinators, watch: Watch) -> None:
        self._database, self._coordinators, self._watch = database, coordinators, watch
        self._obstacles = Obstacles(database, coordinators)
        self._waits: Counter[str] = Counter()
        self._all_waits = 0

    async def wait(self, principal: Principal, request_id: str, seconds: float) -> FutureState:
        """The request once it has ended, or as it is after so long."""
        waited = await self.wait_for_any(principal, [request_id], seconds)
        if waited.errors:
            raise waited.errors[request_id]
        return (waited.ended or waited.queued)[0]

    async def result(self, principal: Principal, request_id: str) -> bytes:
        """For a caller who will not come back for it: however long it takes, unless something stands in its way."""
        try:
            while (request := await self.wait(principal, request_id, MAX_WAIT_SECONDS)).status == "queued":
                pass
        except UnavailableError as obstacle:
            raise UnavailableError(_KEPT.sub("", str(obstacle))) from None
        if request.error:
            raise Problem(**request.error).as_error()
        return request.result or b""

    async def wait_for_any(self, principal: Principal, ids: Iterable[str], seconds: float) -> Waited:
        """Returns once one has ended or has an error, or after so long. Large results may be left for the next call."""
        if self._waits[principal.tenant] >= LONG_WAITS or self._all_waits >= LONG_WAITS_IN_ALL:
            seconds = min(seconds, SHORT_SECONDS)
        distinct = list(dict.fromkeys(ids))
        self._waits[principal.tenant] += 1
        self._all_waits += 1
        try:
            with self._watch.listening(distinct) as listener:
                waited = await self._wait(principal, distinct, listener, seconds)
        finally:
            self._waits[principal.tenant] -= 1
            self._all_waits -= 1
        return await self._with_results(waited)

    async def cancel(self, principal: Principal, request_id: str) -> FutureState:
        def write() -> FutureState:
            with self._database.connection() as connection:
                return requests.cancel(connection, principal, request_id)

        request = await run_in_threadpool(write)
        if request.error and request.error["code"] == "cancelled":
            self._coordinators.cancelled(request.pool, request.id)
            self._watch.hear(Ended(request.id, "failed", request.error))
        return request

    async def _wait(self, principal: Principal, ids: list[str], listener: Listener, seconds: float) -> Waited:
        recalled = filter(None, map(self._watch.recall, ids))
        known = {request.id: request for request in recalled if request.visible_to(principal)}
        unsure = {each for each in ids if each not in known or (not seconds and known[each].status == "queued")}
        start = read_at = time.monotonic()
        blocked: dict[str, PissaError] = {}
        expired = not seconds
        while True:
            if unsure:
                await self._refresh(principal, unsure, known, listener)
            waited = _sorted(ids, known, blocked)
            if waited.ended or waited.errors or expired:
                return waited
            self._watch.follow(listener, {request.pool for request in waited.queued})
            await listener.sleep(min(CHECK_POOL_SECONDS, start + seconds - time.monotonic()))
            heard, listener.heard = listener.heard, []
            known |= {ended.id: concluded(known[ended.id], ended) for ended in heard if ended.status}
            unsure = {ended.id for ended in heard if not ended.status}
            if heard:
                continue
            present = time.monotonic()
            expired = present - start >= seconds
            if expired or present - start > 0.9 * CHECK_POOL_SECONDS:  # a timer may ring a little early
                blocked = await self._obstacles.of(waited.queued)
            if listener.missed or blocked or expired or present - read_at >= READ_LOG_SECONDS:
                unsure, read_at, listener.missed = set(ids), present, False

    async def _refresh(
        self, principal: Principal, ids: set[str], known: dict[str, FutureState], listener: Listener
    ) -> None:
        def read() -> dict[str, FutureState]:
            with self._database.connection() as connection:
                return requests.read(connection, principal, ids)

        found = await run_in_threadpool(read)
        ended_meanwhile = {ended.id for ended in listener.heard}
        for request_id in ids - found.keys():
            known.pop(request_id, None)
        for request in found.values():
            known[request.id] = request
            if request.status != "queued":
                self._watch.forget(request.id)
            elif request.id not in ended_meanwhile:
                self._watch.remember(request)

    async def _with_results(self, waited: Waited) -> Waited:
        chosen: list[FutureState] = []
        size = 0
        for request in waited.ended:
            size += request.result_bytes
            if chosen and size > ANSWER_BYTES:
                break
            chosen.append(request)
        if unread := [request.id for request in chosen if request.result_bytes and request.result is None]:
            results = await run_in_threadpool(self._read_results, unread)
            waited.errors.update({each: requests.unknown(each) for each in unread if each not in results})
            kept = [request for request in chosen if request.id not in waited.errors]
            chosen = [request._replace(result=results.get(request.id, request.result)) for request in kept]
        return waited._replace(ended=chosen)

    def _read_results(self, ids: Collection[str]) -> dict[str, bytes]:
        with self._database.connection() as connection:
            return requests.read_results(connection, ids)


def _sorted(ids: list[str], known: dict[str, FutureState], blocked: dict[str, PissaError]) -> Waited:
    waited = Waited([], [], {})
    for request_id in ids:
        if (request := known.get(request_id)) is None:
            waited.errors[request_id] = requests.unknown(request_id)
        elif request.status != "queued":
            waited.ended.append(request)
        elif request_id in blocked:
            waited.errors[request_id] = blocked[request_id]
        else:
            waited.queued.append(request)
    return waited
