"""How the API finds, starts and calls the pools' coordinators. Any of them may be missing at any moment."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import ray
from prometheus_client import Metric
from ray.exceptions import RayError

from pissa_serve.actors.sampling.drafts import Heard
from pissa_serve.clients.errors import UnavailableError
from pissa_serve.clients.schemas.pools import PoolState, Tier
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.coordinator import ANSWER_SECONDS, Coordinator, silence
from pissa_serve.service.pools.feed import Bookmark, FeedPage
from pissa_serve.service.pools.ranks import release_places, reservation_name
from pissa_serve.service.pools.watchers import Drafts
from pissa_serve.service.records.notices import Accepted
from pissa_serve.service.records.tables import PoolRow

NAMESPACE = "pissa"
HEAD_NODE = {"node:__internal_head__": 0.001}
"""The API and the coordinators run there, so that losing a worker costs only its ranks."""
SILENT_SECONDS = 120
"""A coordinator that answers nothing for so long is replaced."""

_RemoteCoordinator: Any = ray.remote(Coordinator)


class Coordinators:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._actors: dict[str, Any] = {}
        self._heard: dict[str, float] = {}
        self._released: set[str] = set()

    def supervise(self, pools: Iterable[PoolRow]) -> None:
        """Give every pool that should run a coordinator. One that should not stops by itself, and loses its places."""
        for pool in pools:
            if not pool.wanted and reservation_name(pool) not in self._released and not find_coordinator(pool):
                release_places(pool)
                self._released.add(reservation_name(pool))
            if not pool.wanted or self._ask(pool.id, lambda actor: actor.confirm.remote(self._settings)):
                self._heard.pop(pool.id, None)
                continue
            options = {"name": pool.id, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
            actor = _RemoteCoordinator.options(
                **options, num_cpus=0, resources=HEAD_NODE, max_concurrency=2**16
            ).remote(self._settings, pool)
            self._actors[pool.id] = actor
            if time.monotonic() - self._heard.setdefault(pool.id, time.monotonic()) > SILENT_SECONDS:
                ray.kill(actor)
                del self._heard[pool.id]

    def announce(self, pool_id: str, accepted: list[Accepted]) -> None:
        if actor := self._actors.get(pool_id):
            actor.announce.remote(accepted)

    def cancelled(self, pool_id: str, request_id: str) -> None:
        if actor := self._actors.get(pool_id):
            actor.cancelled.remote(request_id)

    def release(self, pool_id: str, adapter_id: str) -> None:
        if actor := self._actors.get(pool_id):
            actor.release.remote(adapter_id)

    async def follow(self, pool_id: str, bookmark: Bookmark | None, seconds: float) -> FeedPage | None:
        """What the pool's feed says within so long. None if the coordinator is away."""
        news: FeedPage | None = await self._await(pool_id, "follow", bookmark, seconds)
        return news

    async def drafts(self, pool_id: str, heard: dict[str, Heard], seconds: float) -> Drafts | None:
        """The tokens that these requests get within so long. None if the coordinator is away."""
        drafts: Drafts | None = await self._await(pool_id, "drafts", heard, seconds)
        return drafts

    def state(self, pool: PoolRow) -> PoolState:
        if not pool.wanted:
            return PoolState(status="stopped")
        since = self._heard.get(pool.id, time.monotonic())
        state: PoolState | None = self._ask(pool.id, lambda actor: actor.state.remote(pool.generation))
        return state or PoolState(status="starting", silent_seconds=silence(since))

    def tiers(self, pool_id: str, adapter_ids: list[str]) -> dict[str, Tier]:
        return self._ask(pool_id, lambda actor: actor.tiers.remote(adapter_ids)) or {}

    def obstacles(self, pool_id: str) -> dict[str, str]:
        return self._ask(pool_id, lambda actor: actor.obstacles.remote()) or {}

    def metrics(self, pool_id: str) -> list[Metric]:
        return self._ask(pool_id, lambda actor: actor.metrics.remote()) or []

    async def _await(self, pool_id: str, method: str, place: object, seconds: float) -> Any:
        if actor := self._actors.get(pool_id):
            with suppress(RayError, TimeoutError):
                async with asyncio.timeout(seconds + ANSWER_SECONDS):
                    return await getattr(actor, method).remote(place, seconds)
        return None

    def _ask(self, pool_id: str, call: Callable[[Any], Any]) -> Any:
        if actor := self._actors.get(pool_id):
            with suppress(RayError):
                return ray.get(call(actor), timeout=ANSWER_SECONDS)
        return None


def find_coordinator(pool: PoolRow) -> Any:
    with suppress(ValueError):
        return ray.get_actor(pool.id, NAMESPACE)
    return None


def await_start(pool: PoolRow) -> None:
    """Return once the pool has its ranks, or raise why it did not get them."""
    while True:
        with suppress(RayError):
            state = ray.get(actor.state.remote(pool.generation)) if (actor := find_coordinator(pool)) else None
            if state and state.status == "failed":
                raise UnavailableError(f"The pool for {pool.name} did not start: {state.error.message}")
            if state and state.status != "starting":
                return
        time.sleep(0.1)


def drain(pools: Sequence[PoolRow], seconds: float) -> None:
    """End the coordinators, after giving them so long to finish their pass and take snapshots."""
    running = {pool: actor for pool in pools if (actor := find_coordinator(pool))}
    deadline = time.monotonic() + seconds
    for actor in running.values():
        actor.stop.remote()
    while any(map(find_coordinator, running)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for actor in running.values():
        ray.kill(actor)
    for pool in pools:
        release_places(pool)
