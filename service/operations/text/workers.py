"""Runs a model's tokenizer and templates outside the API's process, within limits of time and memory.

They come with the model, and nothing says that they are quick.
"""

import asyncio
import os
import resource
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import psutil
import ray
from ray.exceptions import RayActorError

from pissa_serve.clients.errors import ModelError, PissaError, UnavailableError
from pissa_serve.service.operations.text.tokenizer import ModelText
from pissa_serve.service.pools.coordinators import HEAD_NODE
from pissa_serve.service.records.tables import PoolRow

BASE_SECONDS, TOKENS_PER_SECOND = 2, 4096
"""A call may take so much CPU time, and more in a pool for long sequences."""
SPARE_BYTES = 2 * 2**30
WAIT_SECONDS = 600

P = ParamSpec("P")
Result = TypeVar("Result")
Side = Literal["prompts", "answers"]
"""Each has its own process, so that a long prompt holds up no answer."""


class TextActor:
    def __init__(self, model: str, revision: str | None, max_tokens: int) -> None:
        sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts in a third of the time
        os.environ.update(TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")
        self._source, self._seconds = (model, revision, max_tokens), BASE_SECONDS + max_tokens / TOKENS_PER_SECOND
        self._model: ModelText | None = None

    def run(self, function: Callable[..., Result], *arguments: object) -> Result | PissaError:
        try:
            if self._model is None:
                self._model = ModelText(*self._source)
                most = psutil.Process().memory_info().vms + SPARE_BYTES
                resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
            with _cpu_limit(self._seconds):
                return function(self._model, *arguments)
        except MemoryError:
            return ModelError(f"The model's template or tokenizer wanted more than {SPARE_BYTES >> 30} GiB for this.")
        except PissaError as error:
            return error


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Python is interrupted. Compiled code that goes on regardless ends the process."""

    def interrupt(*_: object) -> None:
        raise ModelError(f"The model's template or tokenizer took more than {seconds:.0f} s for this.")

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class TextWorker:
    """It takes one call at a time, and tenants take turns. Its process starts with the first call."""

    def __init__(self, pool: PoolRow) -> None:
        self._source = [pool.settings[name] for name in ("model", "revision", "max_sequence_tokens")]
        self._actor: Any = None
        self._turn, self._tenants_turn = asyncio.Lock(), defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def run(
        self, tenant: str, function: Callable[Concatenate[ModelText, P], Result], *arguments: P.args, **_: P.kwargs
    ) -> Result:
        own_turn = self._tenants_turn[tenant]
        await own_turn.acquire()
        # A caller that leaves cannot call the process back, so its turn lasts until the answer.
        call = asyncio.create_task(self._call(function, arguments))
        call.add_done_callback(lambda _: own_turn.release())
        answer: Result | PissaError = await asyncio.shield(call)
        if isinstance(answer, PissaError):
            raise answer
        return answer

    async def _call(self, function: object, arguments: Iterable[object]) -> Any:
        async with self._turn:
            if self._actor is None:
                remote: Any = ray.remote(TextActor)
                self._actor = remote.options(num_cpus=0, resources=HEAD_NODE).remote(*self._source)
            try:
                async with asyncio.timeout(WAIT_SECONDS):
                    return await self._actor.run.remote(function, *arguments)
            except (RayActorError, TimeoutError):
                ray.kill(self._actor)
                self._actor = None
                return UnavailableError("The model's tokenizer or template stopped, or took too long over this.")


class TextWorkers:
    def __init__(self) -> None:
        self._workers: dict[tuple[str, int, Side], TextWorker] = {}

    def of(self, pool: PoolRow, side: Side) -> TextWorker:
        return self._workers.setdefault((pool.id, pool.generation, side), TextWorker(pool))

    def keep(self, pools: Iterable[PoolRow]) -> None:
        """Let go of those whose pool has stopped. Ray ends a process once no request holds it."""
        running = {(pool.id, pool.generation) for pool in pools if pool.wanted}
        for key in [key for key in list(self._workers) if key[:2] not in running]:
            del self._workers[key]
