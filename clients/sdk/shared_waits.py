"""Lets coroutines that wait at the same time share one request."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from pissa_serve.clients.schemas.futures import MAX_WAITED_FUTURES
from pissa_serve.clients.sdk.tickets import Ticket

PROMPT_GROUPS, LINGER_SECONDS, MAX_LINGER_SECONDS = 4, 0.002, 0.25
"""With more groups than that under way, a new one stays open so much longer for each, and so they stay few."""
Look = Callable[[Sequence[Ticket]], Awaitable[None]]


class _Group:
    """It takes members until its first request is sent, and asks again until the last has left."""

    def __init__(self, look: Look, linger: float) -> None:
        self.members: dict[asyncio.Future[None], Sequence[Ticket]] = {}
        self.room = MAX_WAITED_FUTURES
        self.task = asyncio.create_task(self._serve(look, linger))

    async def _serve(self, look: Look, linger: float) -> None:
        await asyncio.sleep(linger)
        self.room = 0
        try:
            while waiting := self._waiting():
                await look([ticket for tickets in waiting.values() for ticket in tickets])
                for member, tickets in self._waiting().items():
                    if any(ticket.ended or ticket.trouble for ticket in tickets):
                        member.set_result(None)
        except Exception as error:
            for member in self._waiting():
                member.set_exception(error)

    def _waiting(self) -> dict[asyncio.Future[None], Sequence[Ticket]]:
        return {member: tickets for member, tickets in self.members.items() if not member.done()}


class SharedWaits:
    def __init__(self) -> None:
        self._groups: list[_Group] = []

    async def wait(self, tickets: Sequence[Ticket], seconds: float | None, look: Look) -> None:
        """Until there is news of one of these, or the time is up."""
        if not self._groups or self._groups[-1].room < len(tickets):
            linger = LINGER_SECONDS * max(0, len(self._groups) - PROMPT_GROUPS)
            self._groups.append(_Group(look, min(linger, MAX_LINGER_SECONDS)))
        group, member = self._groups[-1], asyncio.get_running_loop().create_future()
        group.members[member] = tickets
        group.room -= len(tickets)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await member
        finally:
            del group.members[member]
            if not group.members:
                self._groups.remove(group)
                group.task.cancel()
