"""Keeps the adapters that are in use on the device, and the others in host memory or object storage."""

import contextlib
import itertools
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.adapters import tiers
from pissa_serve.actors.adapters.flat_layout import FlatLayout
from pissa_serve.actors.adapters.jobs import Jobs
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.adapters.state import AdapterState, buffer_bytes, operand_bytes
from pissa_serve.actors.adapters.tiers import Spilled
from pissa_serve.actors.distributed.agreement import largest, together
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError, PissaError, StorageError
from pissa_serve.clients.schemas.pools import Tier

_CACHE = ""
"""The cache's place among the adapters in host memory."""


@dataclass
class _Entry:
    sizes: Mapping[Tier, int]
    """The most that the adapter takes in each tier on any rank, so that all ranks count alike."""
    spec: AdapterSpec
    layout: FlatLayout
    frozen: bool
    state: AdapterState | Spilled


class AdapterStore:
    """Every rank makes the same calls, and so the same moves. The least recently used adapter leaves a tier first.

    A move builds the new copy on all ranks before any rank lets go of the old one, so a failed move changes nothing.
    """

    def __init__(
        self, device: torch.device, device_bytes: int, host_bytes: int, storage: ObjectStore, jobs: Jobs
    ) -> None:
        self.can_swap = True
        self.fetched: dict[str, PissaError | None] = {}
        self.moved: dict[str, Tier] = {}
        self._device, self._storage = device, storage
        self._budgets: dict[Tier, int] = {"device": device_bytes, "host": host_bytes}
        self._entries: dict[str, _Entry] = {}
        self._tiers: dict[Tier, OrderedDict[str, int]] = {t: OrderedDict() for t in ("device", "host", "storage")}
        """The bytes of what each tier holds, the least recently used first."""
        self._drop_cache: Callable[[], None] = lambda: None
        self._spills = itertools.count()
        self.used: Counter[Tier] = Counter()
        self.moves: Counter[tuple[Tier, Tier]] = Counter()
        self.moved_bytes: Counter[tuple[Tier, Tier]] = Counter()

    def tiers(self) -> dict[str, Tier]:
        return {name: tier for tier, entries in self._tiers.items() for name in entries if name != _CACHE}

    def check_new(self, name: str, spec: AdapterSpec, layout: FlatLayout, frozen: bool) -> dict[Tier, int]:
        """Refuse an adapter that could never be added, or give its size in each tier."""
        if name in self._entries:
            raise ConflictError(f"There already is an adapter {name}.")
        buffers = buffer_bytes(spec, layout.size, frozen)
        if (size := largest(sum(buffers))) > self._budgets["device"]:
            raise InvalidRequestError(
                f"The adapter needs {size:,} bytes on a rank, and the pool has {self._budgets['device']:,} for all "
                "adapters. Choose a lower rank or expert rank, or fewer targets."
            )
        # One whose state fits is never locked out for its operands. It then has the device to itself.
        on_device = min(largest(sum(buffers) + operand_bytes(spec, layout, frozen)), self._budgets["device"])
        return {"device": on_device, "host": largest(tiers.host_bytes(buffers)), "storage": size}

    def add(
        self, name: str, spec: AdapterSpec, layout: FlatLayout, frozen: bool, build: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        """`build` makes the tensors on the device, once there is room for them."""
        sizes = self.check_new(name, spec, layout, frozen)
        # Adapters that make way for a new PiSSA one must not push out the cache that it has just used.
        self._make_room("device", sizes["device"], keep=[_CACHE] if spec.init == "pissa" and not frozen else ())
        adapter = together(lambda: AdapterState(spec, layout, build(), frozen))
        self._entries[name] = _Entry(sizes, spec, layout, frozen, adapter)
        self._enter(name, "device", sizes["device"])

    def remove(self, name: str) -> None:
        self._leave(name, self._tier(name))
        del self._entries[name]
        self.moved.pop(name, None)

    def count_cache(self, own_bytes: int, drop: Callable[[], None]) -> None:
        """Count a cache in host memory that has just been used. When its turn comes to leave, it is dropped."""
        size, self._drop_cache = largest(own_bytes), drop
        if _CACHE in self._tiers["host"]:
            self._leave(_CACHE, "host")
        with contextlib.suppress(PissaError):  # the adapters that were to make way for it have stayed
            if self._make_room("host", size, keep=()):
                self._enter(_CACHE, "host", size)
                return
        warnings.warn(
            f"The PiSSA decomposition takes {size:,} bytes on a rank and found no room within host_bytes. "
            "The next PiSSA adapter will wait for it again.",
            stacklevel=2,
        )
        drop()

    def size(self, name: str) -> int:
        """On the device."""
        self._tier(name)
        return self._entries[name].sizes["device"]

    def resident(self, name: str, keep: Collection[str] = ()) -> AdapterState:
        """The adapter, on the device, with those in `keep` left there. Valid until a call that does not keep it."""
        if (tier := self._tier(name)) != "device":
            self._tiers[tier].move_to_end(name)
            self._make_room("device", self.size(name), keep={name, *keep})
            self._move(name, "device")
        self._tiers["device"].move_to_end(name)
        state = self._entries[name].state
        assert isinstance(state, AdapterState)
        return state

    def in_groups(
        self, names: Sequence[str | None], mixing: bool
    ) -> Iterator[dict[int, AdapterState | PissaError | None]]:
        """Make these adapters resident, as many at a time as fit, or one at a time without `mixing`.

        Each group maps positions in `names` to an adapter, or to why it could not be loaded. None stays None.
        Keep no adapter of a group once you ask for the next: its memory would stay taken after it has moved.
        """
        group: dict[int, AdapterState | PissaError | None] = {}
        held: dict[str, int] = {}
        for index, name in enumerate(names):
            try:
                size = 0 if name is None or name in held else self.size(name)
                if group and (not mixing or size + sum(held.values()) > self._budgets["device"]):
                    yield group
                    group.clear()
                    held = {}
                group[index] = None if name is None else self.resident(name, keep=held)
                held |= {} if name is None else {name: self.size(name)}
            except PissaError as error:
                group[index] = error
        if group:
            yield group

    def can_take(self, size: int) -> bool:
        return True

    def readable(self, name: str) -> AdapterState:
        return self.resident(name)

    def begin_fetch(self, name: str) -> None:
        try:
            self.resident(name)
            self.fetched[name] = None
        except PissaError as error:
            self.fetched[name] = error

    @contextlib.contextmanager
    def prefetching(self, names: Sequence[str], keep: Collection[str | None]) -> Iterator[None]:
        yield

    def evict(self, name: str) -> None:
        """Move an adapter to object storage, freeing its memory."""
        if self._tier(name) != "storage":
            self._move(name, "storage")

    def _tier(self, name: str) -> Tier:
        for tier, entries in self._tiers.items():
            if name in entries:
                return tier
        raise NotFoundError(f"There is no adapter {name}.")

    def _make_room(self, tier: Tier, size: int, keep: Collection[str]) -> bool:
        """Whether there is room now. Nothing moves for an adapter that could not fit anyway."""
        entries = self._tiers[tier]
        if size + sum(entries[name] for name in keep if name in entries) > self._budgets[tier]:
            assert tier == "host", "more adapters are wanted at once than the device holds"
            return False
        while self.used[tier] + size > self._budgets[tier]:
            victim = next(name for name in entries if name not in keep)
            if victim == _CACHE:
                self._leave(_CACHE, tier)
                self._drop_cache()
                continue
            fits = tier == "device" and self._make_room("host", self._entries[victim].sizes["host"], keep)
            self._move(victim, "host" if fits else "storage")
        return True

    def _move(self, name: str, target: Tier) -> None:
        source = self._tier(name)
        entry = self._entries[name]
        key = f"{dist.get_rank()}-{next(self._spills)}"
        try:
            state = together(lambda: self._copy(entry, target, key))
        except Exception:
            self._delete([key] if target == "storage" else [])
            raise
        self._leave(name, source)
        entry.state = state
        self._enter(name, target, entry.sizes[target])
        self.moves[source, target] += 1
        self.moved_bytes[source, target] += entry.sizes["storage"]

    def _copy(self, entry: _Entry, target: Tier, key: str) -> AdapterState | Spilled:
        if isinstance(entry.state, Spilled):
            names, tensors = set(entry.state.shapes), tiers.read_back(entry.state, self._device)
        elif target == "storage":
            return tiers.spill(entry.state.tensors, self._storage, key)
        else:
            device = self._device if target == "device" else torch.device("cpu")
            names, tensors = set(entry.state.tensors), tiers.copy_tensors(entry.state.tensors, device)
        if names != set(tensors):
            raise AssertionError(f"A swap turned {sorted(names)} into {sorted(tensors)}.")
        return AdapterState(entry.spec, entry.layout, tensors, entry.frozen)

    def _enter(self, name: str, tier: Tier, size: int) -> None:
        self._tiers[tier][name] = size
        self.used[tier] += size
        if name != _CACHE:
            self.moved[name] = tier

    def _leave(self, name: str, tier: Tier) -> None:
        self.used[tier] -= self._tiers[tier].pop(name)
        if name != _CACHE and isinstance(state := self._entries[name].state, Spilled):
            self._delete([state.key])

    def _delete(self, keys: Iterable[str]) -> None:
        # A leftover object costs only space, while raising on one rank would set it apart from the others.
        for key in keys:
            with contextlib.suppress(StorageError):
                self._storage.delete(key)
