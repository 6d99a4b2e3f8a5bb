"""How one description of a call serves both the blocking and the asyncio client.

A flow is a generator that does no I/O itself. It yields steps and is sent their results, or thrown their errors:
a request to send, seconds to sleep, a function that may block, or for coroutines only a lock or another coroutine.
Ctrl-C and a task's cancellation are thrown in too, so that a flow can tidy up before it passes them on.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import httpx

from pissa_serve.clients.sdk.shared_waits import SharedWaits
from pissa_serve.clients.sdk.tickets import Uncollected

T = TypeVar("T")
P = ParamSpec("P")
Step = httpx.Request | float | Callable[[], Any] | asyncio.Lock | Coroutine[Any, Any, Any]
Flow = Generator[Step, Any, T]


@dataclass
class Retries:
    count: int
    patience: float
    """Seconds that a training call keeps trying, so that it outlasts a restart or a full queue."""
    heard: bool = False
    """Whether the server has ever answered. Until then, silence more likely means a wrong address."""


class _Connection:
    """What a client shares with all its handles."""

    def __init__(self, retries: Retries, body_bytes: int, cancel_on_interrupt: bool) -> None:
        self.retries, self.cancel_on_interrupt = retries, cancel_on_interrupt
        self.body_bytes = body_bytes
        """A larger batch is sent in parts. It falls to the server's limit once that has been met."""
        self.uncollected = Uncollected()


class Blocking(_Connection):
    """Runs flows on the calling thread."""

    def __init__(self, http: httpx.Client, retries: Retries, body_bytes: int, cancel_on_interrupt: bool) -> None:
        super().__init__(retries, body_bytes, cancel_on_interrupt)
        self.http = http

    def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    result = self._take(step)
                except (Exception, KeyboardInterrupt) as error:
                    step = flow.throw(error)
                else:
                    step = flow.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            flow.close()

    def _take(self, step: Step) -> Any:
        if isinstance(step, httpx.Request):
            return self.http.send(step)
        if isinstance(step, asyncio.Lock | Coroutine):
            return None
        return step() if callable(step) else time.sleep(step)


class Awaiting(_Connection):
    """Runs flows on the event loop."""

    def __init__(self, http: httpx.AsyncClient, retries: Retries, body_bytes: int) -> None:
        super().__init__(retries, body_bytes, cancel_on_interrupt=False)
        self.http, self.shared_waits = http, SharedWaits()

    async def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    result = await self._take(step)
                except (Exception, asyncio.CancelledError) as error:
                    step = flow.throw(error)
                else:
                    step = flow.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            flow.close()

    async def _take(self, step: Step) -> Any:
        if isinstance(step, httpx.Request):
            return await self.http.send(step)
        if isinstance(step, asyncio.Lock):
            return await step.acquire()
        if isinstance(step, Coroutine):
            return await step
        return await (asyncio.to_thread(step) if callable(step) else asyncio.sleep(step))


Transport = TypeVar("Transport", bound=Blocking | Awaiting)


class Connected(Generic[Transport]):
    """A client, or a handle that a client gave out."""

    def __init__(self, transport: Transport) -> None:
        self._transport: Transport = transport


class operation(Generic[P, T]):
    """Makes a flow a method, which returns its result on a blocking transport and a coroutine on the other."""

    def __init__(self, flow: Callable[Concatenate[Any, P], Flow[T]]) -> None:
        self._flow = flow
        self.__doc__ = flow.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: Connected[Blocking], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: Connected[Awaiting], owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        bound = self._flow.__get__(instance)

        @functools.wraps(bound)
        def method(*args: Any, **kwargs: Any) -> Any:
            return instance._transport.run(bound(*args, **kwargs))

        return method
