"""Accepts requests. Those that arrive together share one commit, and one call to their pool's coordinator."""

import asyncio
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.base import Schema
from pissa_serve.clients.schemas.futures import Kind
from pissa_serve.service.base.logs import learn
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.watch import Watch
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records.database import Database, is_deadlock, plausible
from pissa_serve.service.records.intake import Identity, Submission, append, no_adapter
from pissa_serve.service.records.notices import Accepted
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import AdapterRow

MAX_GROUP = 128
"""Other writers wait while a group is written."""
DEADLOCK_TRIES = 3
Found = TypeVar("Found")


class Intake:
    def __init__(self, settings: Settings, database: Database, coordinators: Coordinators, watch: Watch) -> None:
        self._settings, self._database, self._coordinators, self._watch = settings, database, coordinators, watch
        self._waiting: list[tuple[Submission, asyncio.Future[FutureState]]] = []
        self._writing: asyncio.Task[None] | None = None
        self._writer = ThreadPoolExecutor(1, "intake")
        self._owner = functools.lru_cache(2**14)(self._read_owner)

    async def accept(self, submission: Submission) -> FutureState:
        """The new request, or the one that it repeats. Nothing undoes what its check writes, if it is refused."""
        answer: asyncio.Future[FutureState] = asyncio.get_running_loop().create_future()
        self._waiting.append((submission, answer))
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_groups())
        return _noted(await answer)

    def accept_alone(self, submission: Submission) -> FutureState:
        """On this thread and in a transaction of its own: for a large one, or one whose check writes."""
        [outcome] = self._write([submission])
        if isinstance(outcome, Exception):
            raise outcome
        return _noted(outcome)

    async def _write_groups(self) -> None:
        """Nothing waits for a group to fill: it is what has arrived during the last commit."""
        while self._waiting:
            group, self._waiting = self._waiting[:MAX_GROUP], self._waiting[MAX_GROUP:]
            # A coordinator also locks adapters in this order, so on PostgreSQL neither holds what the other needs.
            group.sort(key=lambda waiting: waiting[0].adapter or "")
            submissions = [submission for submission, _ in group]
            outcomes = await asyncio.get_running_loop().run_in_executor(self._writer, self._write, submissions)
            for (_, answer), outcome in zip(group, outcomes, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)

    def _write(self, group: Sequence[Submission], tries: int = DEADLOCK_TRIES) -> Sequence[FutureState | Exception]:
        try:
            outcomes, notices = self._commit(group)
        except OperationalError as error:
            return self._write(group, tries - 1) if is_deadlock(error) and tries > 1 else [error] * len(group)
        except Exception as error:
            if len(group) == 1:
                return [error]
            return [outcome for each in group for outcome in self._write([each])]  # only its cause is to fail
        for pool, accepted in notices.items():
            self._coordinators.announce(pool, accepted)
        return outcomes

    def _commit(self, group: Sequence[Submission]) -> tuple[list[FutureState | PissaError], dict[str, list[Accepted]]]:
        outcomes: dict[str, FutureState | PissaError] = {}
        tenants: dict[str, str] = {}
        for submission in group:
            try:
                tenants[submission.id] = self._tenant(submission)
            except PissaError as refusal:
                outcomes[submission.id] = refusal
        new: list[tuple[FutureState, Accepted]] = []
        with self._database.locked(*tenants.values()) as session:
            for submission in [each for each in group if each.id in tenants]:
                try:
                    logged, notice = append(session, self._settings, tenants[submission.id], submission)
                except PissaError as refusal:
                    if len(group) == 1:
                        raise
                    outcomes[submission.id] = refusal
                else:
                    outcomes[submission.id] = logged
                    new += [(logged, notice)] if notice else []
        notices: dict[str, list[Accepted]] = defaultdict(list)
        for logged, notice in new:
            self._watch.remember(logged)
            notices[logged.pool].append(notice)
        return [outcomes[submission.id] for submission in group], notices

    def _tenant(self, submission: Submission) -> str:
        """What the administrator sends to a tenant's adapter is that tenant's."""
        if submission.adapter is None:
            return submission.principal.tenant
        if not plausible(submission.adapter):
            raise no_adapter(submission.adapter)
        return self._owner(submission.adapter) if submission.principal.is_admin else submission.principal.tenant

    def _read_owner(self, adapter_id: str) -> str:
        with self._database.connection() as connection:
            tenant = connection.scalar(select(AdapterRow.tenant).where(AdapterRow.id == adapter_id))
        if tenant is None:
            raise no_adapter(adapter_id)
        return tenant


def digest(kind: Kind, adapter_id: str | None, identity: Identity, request: Schema | bytes) -> str:
    """Tells a repeat from another request under its name. The log holds those of earlier releases, so this stays."""
    hashed = hashlib.sha256(f"{kind} {adapter_id} {identity.seq} ".encode())
    hashed.update(request if isinstance(request, bytes) else request.model_dump_json(exclude_defaults=True).encode())
    return hashed.hexdigest()


def looked_up(find: Callable[[], Found]) -> Callable[[], Found]:
    """Look now, outside the tenant's lock, but raise only in a `check`: a repeat gets its first answer regardless."""
    try:
        found = find()
    except PissaError as error:

        def refuse(error: PissaError = error) -> Found:
            raise error

        return refuse
    return lambda: found


def _noted(logged: FutureState) -> FutureState:
    learn(future=logged.id, adapter=logged.adapter)
    return logged
